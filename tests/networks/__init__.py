"""Small networks of well-known families, with seeded weights, spelled as exporters spell them.

Each function gives a model and feeds for it. Most widths and lengths leave a partial tile.
"""

from networks.convolutional import mobilenet, resnet, unet
from networks.transformers import gpt2, llama, vit, whisper_encoder

NETWORKS = [resnet, mobilenet, unet, vit, gpt2, whisper_encoder, llama]
