"""Reads and describes checkpoints. Nothing here needs transformers.

files, shards, safetensors_file, gguf_file    find tensors, from headers alone
pairing                                       joins codes and scales into MXFP4 weights
foreign                                       finds layers in other formats
experts                                       names, joins and splits experts
quark, compressed_tensors, published          read each layer's settings from config.json
rotations                                     finds which weights are rotated
checkpoint                                    the mapping that `mxfp4.load` returns
"""
