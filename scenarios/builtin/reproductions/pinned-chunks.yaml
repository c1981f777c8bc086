description: Two pinned chunks fill the sliding pool, so the prefill gets no more tokens
fault: pinned-chunks
model: gemma-4-31b
tokens: [3K, 4K+1]
modes: [single]
engine:
  token_budget: 2K
cpu:
  model: tiny
