name: kernel-barrier
model: tiny
tokens: [4097]
modes: [single]
fault: kernel-barrier
