description: Admission charges sliding layers for the whole prompt, so a cold one waits forever
fault: swa-admission
model: gemma-4-31b
tokens: [4K+1]
modes: [incremental, single]
engine:
  token_budget: 2048
cpu:
  model: tiny
