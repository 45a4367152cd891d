"""What a failure of Hugging Face's client means. It wraps one error in another, so the causes are searched too."""

from huggingface_hub import constants, errors


def hub_fault(error: BaseException | None) -> str | None:
    """The cause and the remedy, if trying again at once would not help."""
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return "it is gated; accept its terms on the hub, and log in with `hf auth login`"
        if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            return "the hub has no such repository or revision; check the name, or log in if it is private"
        if status == 429:
            return "the hub's rate limit is reached; wait a few minutes, or log in with `hf auth login`"
        if isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError) and constants.HF_HUB_OFFLINE:
            return "HF_HUB_OFFLINE is set, and it is not in the cache"
        error = error.__cause__
    return None
