description: Seeded random lengths, in fp16 with blocks of 64 and uneven increments
model: llama-3.1-8b
tokens: {random: 24, shortest: 64, longest: 96K, seed: 1}
engine: {dtype: fp16, block_size: 64, increment: 1000, decode_tokens: 20}
cpu:
  model: tiny
  tokens: {random: 12, shortest: 64, longest: 8K, seed: 1}
