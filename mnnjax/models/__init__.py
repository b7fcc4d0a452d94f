"""Pretrained models in ordinary JAX. They know nothing of resources: `mnnjax.compress` does the rest."""

from mnnjax.models._resnet import ResNet, load_resnet
from mnnjax.models.decoder.compressing import compress_llama
from mnnjax.models.decoder.generator import Generator, load_generator
from mnnjax.models.decoder.loading import load_llama
from mnnjax.models.decoder.model import Llama

__all__ = ["Generator", "Llama", "ResNet", "compress_llama", "load_generator", "load_llama", "load_resnet"]
