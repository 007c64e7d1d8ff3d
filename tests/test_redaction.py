import pytest

from autotune.redaction import redacted, without_secrets


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "OPENAI_KEY", "GITHUB_TOKEN_2"]
)
def test_the_value_of_a_secret_variable_is_hidden(monkeypatch, name):
    monkeypatch.setenv(name, "s3cr3t-value")
    assert without_secrets("failed with s3cr3t-value.") == "failed with <hidden>."


def test_secret_flags_are_hidden():
    words = ["--hub-token", "abc", "--api_key=abc", "wandb.token=abc", "https://me:abc@host/x"]
    assert "abc" not in " ".join(redacted(words))


def test_a_language_models_tokens_are_no_secret(monkeypatch):
    monkeypatch.setenv("TOKENIZER", "gpt2-medium")
    monkeypatch.setenv("MAX_TOKENS", "100000000")
    words = ["--max-tokens", "100000000", "--tokenizer=gpt2-medium"]
    assert redacted(words) == words
