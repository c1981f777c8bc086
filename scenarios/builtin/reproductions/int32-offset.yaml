description: Query offsets wrap at 2^31 elements, which is row 131,072 (GPU only)
fault: int32-offset
model: gemma-4-31b
tokens: [128K+1]
modes: [incremental, single]
cpu:
  model: tiny
  tokens: [4K+1]
