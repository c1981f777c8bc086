"""A plugin that plants switchable faults in a real vLLM or SGLang server."""
