"""An OpenAI-compatible server as a target."""
