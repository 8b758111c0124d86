"""Says why the Hugging Face hub refused a model or a dataset, and what to do about it."""

from typing import Literal

from tuneproof.errors import InputError


def refusal(kind: Literal["model", "dataset"], name: str, error: BaseException | None) -> InputError | None:
    """Return None unless the hub itself refused. Its libraries wrap its answer in errors of their own."""
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__ or error.__context__
    if not isinstance(error, HfHubHTTPError):
        return None
    status, what = error.response.status_code, f"{kind} {name!r}"
    page = "huggingface.co/" + "datasets/" * (kind == "dataset") + name.partition("@")[0]
    if isinstance(error, GatedRepoError):
        account = "with the account that `hf auth whoami` names" if status == 403 else "and run `hf auth login`"
        return InputError(f"{what} is gated. Accept its licence at {page}, {account}. Its owner may have to agree.")
    if status == 403:
        return InputError(
            f"{what}: the hub answers 403, so your token may not read it. Let the token read gated repositories, at "
            "huggingface.co/settings/tokens, or run `hf auth login` with another."
        )
    if status == 429:
        return InputError(
            f"{what}: the hub answers 429, as this address or account has sent too many requests. Run again in five "
            "minutes. `hf auth login` gives you a limit of your own."
        )
    if status == 401 or isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):
        return InputError(
            f"unknown {what}: it is no folder, and the hub answers {status}. Correct the name and the revision, or "
            "run `hf auth login` if it is private."
        )
    return None
