description: Cold prompts around common block, window and chunk sizes
model: tiny
tokens: [1, 15, 16, 17, 127, 128, 129, 1K-1, 1K, 1K+1, 2K-1, 2K, 2K+1, 4K-1, 4K, 8K-1, 8K, 8K+1]
modes: [single]
