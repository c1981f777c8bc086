description: The worker is killed by a signal in mid-prefill
fault: worker-killed
model: gemma-4-31b
tokens: [4K+1]
modes: [chunked]
cpu:
  model: tiny
