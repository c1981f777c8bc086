description: The last tile waits forever unless the pass is a multiple of 128 tokens
fault: ragged-tile
model: gemma-4-31b
tokens: [4K, 4K+1, 4K+128]
modes: [single]
cpu:
  model: tiny
