"""Recipes: complete settings for a training run, by name or from a TOML file. Nothing here imports PyTorch."""

from deepspike.recipes.files import list_recipes, load_recipe, to_toml
from deepspike.recipes.recipe import Recipe

__all__ = ["Recipe", "list_recipes", "load_recipe", "to_toml"]
