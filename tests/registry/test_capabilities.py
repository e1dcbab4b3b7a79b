"""What a store can do is learned from its refusals, and the rest goes on working."""

from tests.support.journals import drain
from tests.support.proxy import Reply
from tests.support.sweeps import scores, weights, write_sweep

MISSING = Reply(404, "ENDPOINT_NOT_FOUND")


def test_a_missing_feature_is_tried_once(proxy, remote, server, name):
    refused = []

    def rule(request):
        is_by_tag = "model-versions/search" in request.path and "tags." in request.path
        if is_by_tag or "transition-stage" in request.path:
            refused.append(request)
            return Reply(400, "INVALID_PARAMETER_VALUE") if is_by_tag else MISSING
        return None

    proxy.rule = rule
    assert drain(write_sweep(proxy.url, [1, 2, 3], experiment_name=name)).delivered
    assert len(refused) == 2
    assert scores(remote, name) == [1, 2, 3]
    assert weights(f"models:/{name}@staging", server)["score"] == 3
