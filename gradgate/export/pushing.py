"""Uploading an export to the Hugging Face Hub."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gradgate.oracle.spec.errors import GradgateError

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN to a token that may write"


def check_push(repository: str, public: bool) -> None:
    """Refuse a push that the token or the repository would not allow. This changes nothing."""
    import huggingface_hub

    hub, owner = huggingface_hub.HfApi(), repository.partition("/")[0]
    with _asking(f"Cannot push to {repository}"):
        if not huggingface_hub.get_token():
            raise GradgateError(f"there is no token; {_LOG_IN}")
        user = hub.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise GradgateError(f"the token only reads; {_LOG_IN}")
        names = [account["name"] for account in (user, *user.get("orgs", ()))]
        if hub.repo_exists(repository):
            _check_visibility(hub.model_info(repository).private, public)
        elif owner.lower() not in map(str.lower, names):
            raise GradgateError(f"it does not exist, and the token is for {', '.join(names)}")


def push(files: Mapping[str, Path], repository: str, public: bool, kept: Path) -> str:
    """Upload the files, by their names there, as one commit -> the repository's address."""
    import huggingface_hub

    hub = huggingface_hub.HfApi()
    with _asking(f"{kept} is written, and `hf upload` can send it, but the push failed"):
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        _check_visibility(hub.model_info(repository).private, public)  # it may have changed since
        added = [huggingface_hub.CommitOperationAdd(name, path) for name, path in files.items()]
        hub.create_commit(repository, added, commit_message="Export from gradgate")
    return str(address)


def _check_visibility(is_private: bool | None, public: bool) -> None:
    if is_private and public:
        raise GradgateError("it is private; make it public on the Hub, or leave --public out")
    if not (is_private or public):
        raise GradgateError("it is public; add --public to publish this model there")


@contextmanager
def _asking(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP library, and so its errors, differ between versions
        reason = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
        raise GradgateError(f"{failure}: {reason.rstrip('.') or type(error).__name__}.") from error
