"""All the code that needs transformers, which is optional.

loading/, saving, converting/, scoring    the four jobs
source/                                   a model on disk, which all but saving start from
texts/                                    text files, for calibrating and scoring
internals                                 the only module that uses transformers' private names
"""

from mxfp4._core import extras

extras.require("transformers", "working with Hugging Face models")
