"""A service that limits each customer's API key, and answers 429 with Retry-After.

Run it with `uvicorn --app-dir examples fastapi_service:app`.
"""

import math
from typing import Annotated

from fastapi import FastAPI, Header
from fastapi.responses import JSONResponse

from throttle import RateLimitExceeded, rate_limited

app = FastAPI()


@app.exception_handler(RateLimitExceeded)
async def too_many_requests(request, error):
    headers = {"Retry-After": str(math.ceil(error.retry_after))}
    return JSONResponse({"detail": "Too many requests"}, 429, headers)


@app.get("/search")
@rate_limited(3, 60, key="x_api_key")  # below the route: FastAPI never calls what is above it
async def search(query: str, x_api_key: Annotated[str, Header()]):
    return {"results": [query]}
