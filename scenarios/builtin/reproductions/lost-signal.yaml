description: A tile's signal is now and then wiped by a late reset
fault: lost-signal
model: gemma-4-31b
tokens: [1K]
modes: [single]
repeats: 100
cpu:
  model: tiny
  tokens: [256]
