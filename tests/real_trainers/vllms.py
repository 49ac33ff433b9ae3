"""vLLM's released wheel, on its CPU platform."""

from tests.real_trainers.releases import installed

# What its command line and its models import. None is among our own dependencies, so none hides one of those.
RELEASES = """
    vllm==0.35.0
    aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 apache-tvm-ffi==0.1.11 attrs==26.1.0 blake3==1.0.12
    cbor2==6.3.0 compressed-tensors==0.20.1 frozenlist==1.8.0 ijson==3.6.0 jiter==0.21.0
    jsonschema-specifications==2025.9.1 jsonschema==4.26.0 llguidance==1.7.6 loguru==0.8.0 msgspec==0.23.0
    multidict==7.3.0 openai==3.76.1 orjson==3.13.0 oss-harmony==0.0.12 partial-json-parser==0.2.1.1.post7
    prometheus-client==0.27.0 propcache==0.5.4 pybase64==1.5.4 pyzmq==27.3.0 referencing==0.37.0 rpds-py==2026.9.1
    sentencepiece==0.2.3 setproctitle==1.3.8 tiktoken==0.14.0 uvloop==0.24.0 watchfiles==1.3.0 xgrammar==0.2.9
    yarl==1.25.1
""".split()  # noqa: SIM905


def environment_of_vllm(folder):
    return {
        "PYTHONPATH": str(installed(*RELEASES)),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_HOST_IP": "127.0.0.1",  # or it would look for a route to the internet
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }
