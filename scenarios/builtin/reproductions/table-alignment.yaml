description: The block table is not padded to the width that the kernel reads
fault: table-alignment
model: gemma-4-31b
tokens: [8K]
modes: [single]
engine:
  block_size: 32
  max_length: 9416
cpu:
  model: tiny
