"""The Python client. Queue and AsyncQueue are two thin faces of one Session."""

from .asynchronous import AsyncQueue, AsyncTask
from .blocking import Queue, Task

__all__ = ["AsyncQueue", "AsyncTask", "Queue", "Task"]
