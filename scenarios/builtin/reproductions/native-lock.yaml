description: Native code locks a mutex twice with the GIL held
fault: native-lock
model: gemma-4-31b
tokens: [4K+1]
modes: [chunked]
cpu:
  model: tiny
