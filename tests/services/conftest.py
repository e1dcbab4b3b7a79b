import pytest

from tests.support.servers import S3_KEYS, s3_server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """An S3 server with a bucket named `bucket`: its endpoint, keys and a pyarrow filesystem."""
    from types import SimpleNamespace

    from pyarrow.fs import S3FileSystem

    with s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        yield SimpleNamespace(
            endpoint=endpoint,
            environment=S3_KEYS
            | {
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_ENDPOINT_URL": endpoint,
                "MLFLOW_S3_ENDPOINT_URL": endpoint,
            },
            filesystem=S3FileSystem(
                access_key="test", secret_key="test", endpoint_override=endpoint, region="us-east-1"
            ),
        )
