"""Counting events into frames, and the settings for it that a model carries."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from deepspike.errors import InputError, from_settings, require_count, require_known
from deepspike.events import loops
from deepspike.events.arrays import EVENT, MAX_BYTES, Recording, Size, as_events, as_size, in_time_order

Span = tuple[int, int]
"""From a time up to but not including another, in microseconds."""

_MAX_CLIPS = 10**7


def to_frames(
    events: Any,
    size: Size | int,
    time_steps: int | None = None,
    *,
    by: str = "count",
    window_us: int | None = None,
    resize: Size | int | None = None,
    span: Span | None = None,
) -> torch.Tensor:
    """Events counted by pixel and polarity, as float32 `[T,2,H,W]`. Each event lands in exactly one frame.

    Args:
        events: What `read` gives, or anything that `as_events` takes.
        size: The sensor's (height, width).
        time_steps: T.
        by: "count" gives each frame ⌊N/T⌋ events, and the last the rest too. "duration" gives each an equal time.
        window_us: In place of `time_steps`: how long each frame lasts. There are as many as it takes.
        resize: A smaller (height, width) for the frames. Each pixel's events go to the cell that holds its corner.
        span: Frame only the events of this time, and divide all of it. By default, from the first to the last event.
    """
    height, width = as_size(size, "size")
    rows, columns = (height, width) if resize is None else as_size(resize, "resize")
    if rows > height or columns > width:
        raise InputError(f"Frames can only shrink: resize={resize} must be at most the sensor's {(height, width)}.")
    require_known(by, ("count", "duration"), "way to divide events")
    if (time_steps is None) == (window_us is None):
        raise InputError("Give either time_steps, for that many frames, or window_us, for frames of that length.")
    require_count(*((time_steps, "time_steps") if window_us is None else (window_us, "window_us")))
    ours = isinstance(events, np.ndarray) and events.dtype == EVENT and events.ndim == 1
    events = np.ascontiguousarray(events) if ours else as_events(events)
    if (span or window_us or by == "duration") and not loops.survey(events)[0]:
        events = in_time_order(events)
    if span and not span[0] < span[1]:
        raise InputError(f"span must be a start and a later end, not {span!r}.")
    start, end = map(int, span or span_of(events))
    steps = time_steps or -(-(end - start) // (window_us or 1))
    if steps * 2 * rows * columns * 4 > MAX_BYTES:
        raise InputError(f"{steps:,} frames of {rows}×{columns} take over {MAX_BYTES >> 30} GiB. Ask for fewer.")
    if window_us:
        edges = loops.first_at_or_after(events, np.append(start + np.arange(steps) * min(window_us, end - start), end))
    elif by == "duration":
        edges = loops.first_at_or_after(events, equal_times((start, end), steps))
    else:
        events = during(events, span) if span else events
        edges = equal_counts(len(events), steps)
    # A count in float32 stalls at 2²⁴.
    frames = np.empty((steps, 2, rows, columns), np.float32 if len(events) <= 2**24 else np.uint32)
    if loops.count_into(events, edges, height, width, frames):
        return torch.from_numpy(frames.astype(np.float32, copy=False))
    events = as_events(events)  # which sorts them and turns a polarity of -1 into 0, or else raises
    if len(outside := events[(events["x"] >= width) | (events["y"] >= height)]):
        _, x, y, _ = outside[0]
        raise InputError(f"An event at x = {x}, y = {y} is outside a sensor {height} high and {width} wide.")
    return to_frames(events, size, time_steps, by=by, window_us=window_us, resize=resize, span=span)


def span_of(events: np.ndarray) -> Span:
    """The least span that holds sorted events."""
    t = events["t"]
    return (int(t[0]), int(t[-1]) + 1) if len(t) else (0, 1)


def during(events: np.ndarray, span: Span) -> np.ndarray:
    """A view of the sorted events in `span`."""
    first, last = loops.first_at_or_after(events, np.array(span, np.int64))
    return events[first:last]


def equal_counts(count: int, steps: int) -> np.ndarray:
    """The `steps + 1` indices between frames. With too few events to go round, the first frames get one each."""
    if count < steps:
        return np.minimum(np.arange(steps + 1), count)
    edges = np.arange(0, (steps + 1) * (count // steps), count // steps)
    edges[-1] = count
    return edges


def equal_times(span: Span, steps: int) -> np.ndarray:
    """The `steps + 1` times between frames, such that t falls in frame ⌊T·(t − start) / (end − start)⌋."""
    (whole, rest), k = divmod(span[1] - span[0], steps), np.arange(steps + 1)
    return span[0] + k * whole - (-k * rest // steps)


@dataclass(frozen=True)
class Framing:
    """How a recording becomes a model's input: one clip `[T,2,H,W]`, or one for each window of `clip_us`.

    It is saved with the model, so that later uses agree with training.
    """

    sensor: Size
    size: Size
    time_steps: int
    by: str = "count"
    clip_us: int = 0
    """0 takes a recording whole."""

    def __post_init__(self) -> None:
        for name in "sensor", "size":
            object.__setattr__(self, name, as_size(getattr(self, name), f"The framing's {name}"))  # JSON gives lists
        if self.size[0] > self.sensor[0] or self.size[1] > self.sensor[1]:
            raise InputError(f"Frames of {self.size} are larger than the sensor, {self.sensor}. Make them smaller.")
        require_count(self.time_steps, "The framing's time_steps")
        require_known(self.by, ("count", "duration"), "way to divide events")
        require_count(self.clip_us, "clip_us", least=0, most=2**60)

    @classmethod
    def from_dict(cls, values: Any) -> "Framing":
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        return from_settings(cls, values, "framing")

    def spans(self, events: np.ndarray) -> list[Span]:
        """The time of each clip of sorted events. Windows without events are left out.

        What remains after the last whole window is a clip if it is at least half as long, and else joins that window.
        """
        start, end = span_of(events)
        count = max(1, (2 * (end - start) + self.clip_us) // (2 * self.clip_us)) if self.clip_us else 1
        if count > _MAX_CLIPS:
            raise InputError(f"It lasts {(end - start) / 1e6:,.0f} s, or over {_MAX_CLIPS:,} clips. Make them longer.")
        times = np.append(start + np.arange(count) * self.clip_us, end)
        (active,) = np.diff(loops.first_at_or_after(events, times)).nonzero()
        return list(zip(times[active].tolist(), times[active + 1].tolist(), strict=True))

    def clips(
        self, recording: Recording, name: object = "the recording", within: Span | None = None
    ) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Each clip of a recording, or of a part of it: the time at which each frame ends `[T]`, and the frames."""
        events = during(recording.events, within) if within else recording.events
        try:
            if recording.sensor not in (None, self.sensor):
                raise InputError(
                    f"Its sensor's height and width are {recording.sensor}, and the model's are {self.sensor}. "
                    "Use recordings from one kind of camera."
                )
            if not len(events):
                raise InputError(f"It has no events in the span {within}, in microseconds. Correct its labels.")
            _, bottom, right = loops.survey(events)
            if bottom >= self.sensor[0] or right >= self.sensor[1]:
                raise InputError(
                    f"Its events reach x = {right} and y = {bottom}, outside the model's sensor, which is "
                    f"{self.sensor[1]} wide and {self.sensor[0]} high. If the camera is the same, train with its true "
                    "size as the task options sensor_width and sensor_height."
                )
            spans = self.spans(events)
        except InputError as error:
            raise InputError(f"Cannot frame {name}. {error}") from None
        for span in spans:
            part = during(events, span)
            frames = to_frames(part, self.sensor, self.time_steps, by=self.by, resize=self.size, span=span)
            if self.by == "duration":
                yield equal_times(span, self.time_steps)[1:], frames
            else:
                yield part["t"][equal_counts(len(part), self.time_steps)[1:] - 1] + 1, frames
