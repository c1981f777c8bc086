"""`stallscope monitor`: passive, long-running observation of an LLM server."""
