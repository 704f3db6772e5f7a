"""`attach` on botocore, with dummy credentials."""

import contextlib
import json
import threading
from datetime import datetime

import botocore.config
import botocore.exceptions
import botocore.session
import pytest
from botocore.retries.standard import ThrottledRetryableChecker

from scripted_server import Reply
from simulation import Leaky
from support import in_thread, real_time
from throttle import LimiterRuleInvalidError, RateLimiter, RateLimitExceeded
from throttle.clients import botocore as for_botocore
from throttle.http import feedback


def dynamodb(server, **config):
    return botocore.session.get_session().create_client(
        "dynamodb",
        region_name="us-east-1",
        endpoint_url=server.url,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=botocore.config.Config(**config),
    )


def throttled(code="ThrottlingException"):
    return Reply(400, (), json.dumps({"__type": f"com.amazon#{code}"}).encode())


@pytest.mark.slow
def test_botocore_with_its_own_retries_is_seldom_refused(serve):
    limit, lock, refused = Leaky(100, 1), threading.Lock(), []

    def script(request):
        with lock:
            refused.append(limit.standing(now := real_time())[0] + 1 > limit.size)
            return throttled() if refused[-1] else limit.spend(now, 1) or Reply(body=b"{}")

    with contextlib.closing(for_botocore.attach(dynamodb(serve(script)))) as client:
        callers = [in_thread(lambda: [client.list_tables() for _ in range(100)]) for _ in range(6)]
        assert [len(each.result(60)) for each in callers] == [100] * 6
    assert sum(refused) / len(refused) < 0.03


def test_each_of_botocores_attempts_pays_and_a_refusal_of_ours_reaches_the_caller(serve):
    server, limiter = serve([throttled(), Reply(body=b"{}")]), RateLimiter(2, 3600, max_in_flight=1)
    client = for_botocore.attach(dynamodb(server), limiter, key=None, max_wait=5)
    with contextlib.closing(client):
        client.list_tables()
        with pytest.raises(RateLimitExceeded):
            client.list_tables()
        with pytest.raises(LimiterRuleInvalidError, match="attach it once"):
            for_botocore.attach(client)
    assert (len(server.requests), limiter.status().in_flight) == (2, 0)


def test_every_code_that_botocore_takes_for_throttling_is_a_refusal():
    doubtful = []
    for code in vars(ThrottledRetryableChecker)["_THROTTLED_ERROR_CODES"]:
        reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": 400}}
        said = feedback(botocore.exceptions.ClientError(reply, "Call"))
        assert said.refused, code
        doubtful += [code] * said.doubtful
    assert sorted(doubtful) == ["LimitExceededException", "TransactionInProgressException"]


def test_botocore_signs_after_the_wait_and_a_presigned_url_is_free(serve, throttle_time):
    server, limiter = serve(lambda request: Reply(body=b"{}")), RateLimiter(1, 1800)
    with contextlib.closing(for_botocore.attach(dynamodb(server), limiter)) as client:
        client.generate_presigned_url("list_tables")
        [client.list_tables() for _ in "12"]
    first, second = (datetime.fromisoformat(each.headers["X-Amz-Date"]) for each in server.requests)
    assert ((second - first).seconds, throttle_time.elapsed) == (1800, 1800)


def test_an_attempt_lasts_until_its_reply_which_is_read(serve):
    limiter, seen = RateLimiter(learn=True, max_in_flight=5), []
    server = serve(lambda request: seen.append(limiter.status().in_flight) or Reply(body=b"{}"))
    with contextlib.closing(for_botocore.attach(dynamodb(server), limiter, key=None)) as client:
        client.list_tables()
    assert (seen, limiter.status().learned.summary) == ([1], "no limit seen")
