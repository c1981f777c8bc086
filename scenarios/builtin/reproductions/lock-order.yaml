description: Two threads take two locks in opposite order
fault: lock-order
model: gemma-4-31b
tokens: [4K+1]
modes: [chunked]
cpu:
  model: tiny
