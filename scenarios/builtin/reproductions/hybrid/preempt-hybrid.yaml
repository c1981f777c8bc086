description: Recurrent state blocks are never recycled, so the request preempts itself forever
fault: preempt-loop
model: qwen3.5-27b
tokens: [3136, 4K+1]
modes: [single]
engine:
  token_budget: 2K
cpu:
  engine: {tensor_parallel: 4}
