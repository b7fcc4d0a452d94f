"""Pretrained models in ordinary JAX. They know nothing of resources: `mnnjax.compress` does the rest."""

from mnnjax.models._llama import Llama
from mnnjax.models._llama_loading import load_llama
from mnnjax.models._resnet import ResNet, load_resnet

__all__ = ["Llama", "ResNet", "load_llama", "load_resnet"]
