"""The kinds of input, a file each."""

from lightning_xai.modalities.image import Image
from lightning_xai.modalities.table import Table
from lightning_xai.modalities.text import Text

MODALITIES = {modality.name: modality for modality in (Image, Table, Text)}
