"""The FastAPI applications. They run under Ray Serve or plain uvicorn."""
