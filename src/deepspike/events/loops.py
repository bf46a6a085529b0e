"""The loops over events. They are serial, because a forked loader process dies in one of Numba's parallel loops."""

from typing import Any

import numba
import numpy as np

from deepspike.kernels.cpu.launch import cached

_kernel = cached(nogil=True, error_model="numpy")
_intrinsic: Any = numba.extending.intrinsic

PACKET_HEADER = 28
"""Bytes before the events of an AEDAT 3.1 packet."""
_POLARITY_PACKET = 1
_BLOCK = 1024
_FRACTION_BITS = 30
"""Enough for (y × ⌈2³⁰·h / H⌉) >> 30 to equal ⌊y·h / H⌋ on any sensor."""


@_intrinsic
def _byte_swapped(context: Any, word: Any) -> Any:
    return word(word), lambda _, builder, signature, arguments: builder.bswap(arguments[0])


@_kernel
def unpack(body: np.ndarray, layout: tuple[int, ...], epoch: int, out: np.ndarray) -> tuple[int, bool, int, int]:
    """Decode records of a 32-bit address and a 32-bit time into `out`, keeping only polarity events.

    Returns their number, and then their `survey`.
    """
    big_endian, address_at, x_at, x_mask, y_at, y_mask, p_at, kind_mask, kind = layout
    records, words = body.view(np.int64), out.view(np.int64)
    strangers = steps = bottom = right = before = 0
    # Keeping every record lets this loop vectorise. The others are marked, and dropped afterwards.
    for i in range(len(records)):
        record = _byte_swapped(records[i]) if big_endian else records[i]
        address, time = record >> (address_at & 63), (record >> ((32 - address_at) & 63)) & 0xFFFFFFFF
        x, y, p = (address >> (x_at & 63)) & x_mask, (address >> (y_at & 63)) & y_mask, (address >> (p_at & 63)) & 1
        place = x | y << 16 | p << 32 | np.int64(address & kind_mask != kind) << 63
        words[2 * i], words[2 * i + 1] = epoch + time, place
        strangers |= place
        steps |= time - before
        bottom, right, before = max(bottom, y), max(right, x), time
    if strangers >= 0:
        return len(records), steps >= 0, bottom, right
    kept = 0
    for i in range(len(records)):
        time, place = words[2 * i], words[2 * i + 1]
        words[2 * kept], words[2 * kept + 1] = time, place
        kept += place >= 0
    ordered, bottom, right = survey(out[:kept])
    return kept, ordered, bottom, right


@_kernel
def unpack_packets(body: np.ndarray, layout: tuple[int, ...], out: np.ndarray) -> tuple[int, int, int]:
    """Decode AEDAT 3.1. Returns the events, the sources as a bit mask, and the byte reached: the end if all is well."""
    count = sources = at = 0
    while at + PACKET_HEADER <= len(body):
        head = body[at : at + PACKET_HEADER].view(np.int32)
        size, overflows, capacity, number = np.int64(head[1]), np.int64(head[3]), np.int64(head[4]), np.int64(head[5])
        start, kind = at + PACKET_HEADER, head[0] & 0xFFFF
        if size <= 0 or overflows < 0 or not 0 <= number <= capacity or capacity * size > len(body) - start:
            break
        if kind & 0x8000 or (kind == _POLARITY_PACKET and size != 8):  # the top bit marks compression
            break
        if kind == _POLARITY_PACKET:
            count += unpack(body[start : start + 8 * number], layout, overflows << 31, out[count:])[0]
            sources |= 1 << ((head[0] >> 16) & 31)
        at = start + int(capacity * size)
    return count, sources, at


@_kernel
def _byte(body: np.ndarray, at: int) -> Any:
    return np.int64(body[np.uint64(at)])  # a signed index could count from the end, which stops vectorisation


@_kernel
def unpack_atis(body: np.ndarray, out: np.ndarray) -> tuple[bool, int, int]:
    """Decode records of x, y, then a polarity bit and 23 bits of time. Returns their `survey`."""
    words = out.view(np.int64)
    steps = bottom = right = before = 0
    for i in range(len(out)):
        x, y = _byte(body, 5 * i), _byte(body, 5 * i + 1)
        rest = _byte(body, 5 * i + 2) << 16 | _byte(body, 5 * i + 3) << 8 | _byte(body, 5 * i + 4)
        time = rest & 0x7FFFFF
        words[2 * i], words[2 * i + 1] = time, x | y << 16 | (rest >> 23) << 32
        steps |= time - before
        bottom, right, before = max(bottom, y), max(right, x), time
    return steps >= 0, bottom, right


@_kernel
def survey(events: np.ndarray) -> tuple[bool, int, int]:
    """Whether events are in time order, their greatest y, and their greatest x."""
    words, steps, bottom, right = events.view(np.int64), 0, 0, 0
    before = words[0] if len(events) else 0
    for i in range(len(events)):
        time, place = words[2 * i], words[2 * i + 1]
        steps |= time - before
        bottom, right, before = max(bottom, (place >> 16) & 0xFFFF), max(right, place & 0xFFFF), time
    return steps >= 0, bottom, right


@_kernel
def first_at_or_after(events: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Where each of `times` falls among sorted events. NumPy's searchsorted would copy the whole column first."""
    return np.searchsorted(events.view(np.int64)[::2], times)


@_kernel
def count_into(events: np.ndarray, edges: np.ndarray, height: int, width: int, frames: np.ndarray) -> bool:
    """Fill `frames` `[T,2,h,w]`, the k-th from events `edges[k]` to `edges[k + 1]` of a larger or equal sensor.

    Returns False, and stops, at an event that is out of order, outside the sensor, or of a polarity not 0 or 1.
    """
    steps, _, rows, columns = frames.shape
    words, counts, cells = events.view(np.int64), frames.reshape(steps, -1), np.empty(_BLOCK, np.uint32)
    for step in range(steps):
        frame = counts[step]
        frame[:] = 0
        # Working out a block's cells vectorises, which leaves only an increment for each event.
        for start in range(edges[step], edges[step + 1], _BLOCK):
            count, before = min(_BLOCK, edges[step + 1] - start), words[2 * max(start - 1, 0)]
            if not _find_cells(words[2 * start :], count, before, height, width, rows, columns, cells):
                return False
            for i in range(count):
                frame[cells[i]] += frames.dtype.type(1)
    return True


@_kernel
def _find_cells(
    words: np.ndarray, count: int, before: int, height: int, width: int, rows: int, columns: int, cells: np.ndarray
) -> bool:
    down, across = -(-(rows << _FRACTION_BITS) // height), -(-(columns << _FRACTION_BITS) // width)
    slack = 0
    for i in range(count):
        time, place = words[2 * i], words[2 * i + 1]
        x, y, p = place & 0xFFFF, (place >> 16) & 0xFFFF, (place >> 32) & 0xFFFFFFFF
        slack |= (width - 1 - x) | (height - 1 - y) | (1 - p) | (time - before)
        before = time
        row, column = (y * (down & 0xFFFFFFFF)) >> _FRACTION_BITS, (x * (across & 0xFFFFFFFF)) >> _FRACTION_BITS
        cells[i] = (p * rows + row) * columns + column
    return slack >= 0
