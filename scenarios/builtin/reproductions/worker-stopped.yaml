description: The worker is stopped by a signal in mid-prefill
fault: worker-stopped
model: gemma-4-31b
tokens: [4K+1]
modes: [chunked]
cpu:
  model: tiny
