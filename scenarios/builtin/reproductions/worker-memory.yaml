description: The worker leaks until it reaches its memory limit
fault: worker-memory
model: gemma-4-31b
tokens: [4K+1]
modes: [chunked]
cpu:
  model: tiny
