"""A checkpoint's files on the Hugging Face Hub, and in its cache."""

import contextlib
import json
import warnings
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors

from jaxllm import progress as bars
from jaxllm.checkpoint.folder import ADAPTER, CONFIGS, GENERATION, Folder

REFUSALS = (401, 403, 404)
TEMPLATE = "chat_template.jinja"


class HubFolder(Folder):
    """One commit of a repository. A file is downloaded when it is first asked for.

    When the Hub does not answer, or refuses, the commit that is in the cache is used.
    """

    def __init__(
        self, repo: str, revision: str | None, subfolder: str, progress: bool | None
    ) -> None:
        super().__init__(Path(repo), str(PurePosixPath(repo, subfolder)))
        self._repo, self._revision, self._progress = repo, revision, progress
        self._prefix = f"{subfolder}/" if subfolder else ""
        self._configs = [self._prefix + name for name in (*CONFIGS, ADAPTER)]
        cached = self._cached_snapshot()
        try:
            self._commit, self._files = self._ask_hub(cached)
        except Exception as error:  # the client has no base class for its errors
            if cached is None:
                raise self._explain(error) from error
            self._commit, self._files = cached.name, self._files_of(cached)

    def names(self) -> list[str]:
        return [f.removeprefix(self._prefix) for f in self._files if f.startswith(self._prefix)]

    def has(self, name: str) -> bool:
        return self._prefix + name in self._files

    def remedy(self, *names: str) -> str:
        files = " ".join(self._prefix + name for name in names)
        return (
            "fetch it again with "
            f"`hf download {self._repo} {files} --revision {self._commit} --force-download`"
        )

    def _fetch(self, name: str) -> Path:
        try:
            return self._download(self._prefix + name, self._commit)
        except Exception as error:
            raise self._explain(error, name) from error

    def _download(self, file: str, revision: str | None) -> Path:
        """Given a commit, the client answers from its cache without asking the Hub."""
        shown = bars.wanted(self._progress)
        with contextlib.nullcontext() if shown else hub.utils.disable_progress_bars():
            return Path(hub.hf_hub_download(self._repo, file, revision=revision))

    def _ask_hub(self, cached: Path | None) -> tuple[str, list[str]]:
        """The revision's commit and its files, both of which the client keeps for offline use."""
        repo, revision = self._repo, self._revision
        if not cached or cached.name != self._latest_commit():
            # The cache moves to a new commit only if the Hub hands out that commit's config.
            for config in self._configs:
                with contextlib.suppress(errors.RemoteEntryNotFoundError):
                    self._download(config, revision)
                    break
            cached = self._cached_snapshot()
        with hub.utils.disable_progress_bars():
            revision = cached.name if cached else revision
            snapshot = hub.snapshot_download(repo, revision=revision, allow_patterns=self._configs)
        commit = Path(snapshot).name
        return commit, [file.path for file in hub.get_cached_repo_tree(repo, revision=commit)]

    def _latest_commit(self) -> str | None:
        """Asks only once, so that a cached model does not wait for a busy Hub."""
        timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
        return hub.HfApi().model_info(self._repo, revision=self._revision, timeout=timeout).sha

    def _files_of(self, snapshot: Path) -> list[str]:
        """What a cached commit has on the Hub. An interrupted download may have left fewer.

        jaxllm and `hf download` keep such a list, and jaxllm 0.2 kept one among the Hub's assets.
        transformers only notes what it found absent.
        """
        with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
            return [f.path for f in hub.get_cached_repo_tree(self._repo, revision=snapshot.name)]
        assets = Path(hub.constants.HF_ASSETS_CACHE, "jaxllm", self._repo.replace("/", "--"))
        with contextlib.suppress(OSError):
            return json.loads((assets / snapshot.name / "files.json").read_text())
        files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        has_tokenizer = self._prefix + "tokenizer.json" in files

        def unknown(name: str) -> bool:  # neither here, nor known to be absent
            name = self._prefix + name
            return hub.try_to_load_from_cache(self._repo, name, revision=snapshot.name) is None

        needed = [GENERATION] + ["tokenizer_config.json"] * has_tokenizer
        files += [self._prefix + name for name in needed if unknown(name)]
        if has_tokenizer and unknown(TEMPLATE):  # transformers before 4.47 never asked for it
            warnings.warn(
                f"The cache does not say whether {self.label} has a {TEMPLATE}, so the chat "
                "template may be missing or outdated. Load the model once with the Hub in reach.",
                stacklevel=5,
            )
        return files

    def _cached_snapshot(self) -> Path | None:
        for name in self._configs:
            found = hub.try_to_load_from_cache(self._repo, name, revision=self._revision)
            if isinstance(found, str):
                return Path(found).parents[name.count("/")]
        return None

    def _explain(self, error: Exception, missing: str | None = None) -> OSError:
        repo, revision = self._repo, self._revision
        answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(answer, "response", None), "status_code", None)
        offline = "HF_HUB_OFFLINE is set; unset it" if hub.is_offline_mode() else None
        if isinstance(error, errors.GatedRepoError):
            return PermissionError(
                f"{repo} is gated: accept its licence at https://huggingface.co/{repo}, "
                "then log in with `hf auth login`"
            )
        if missing:
            return OSError(
                f"the cached copy of {self.label} lacks {missing}, and "
                + (f"{offline} to finish the download" if offline else f"the Hub failed: {error}")
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return FileNotFoundError(f"{repo} has no branch, tag or commit {revision!r}")
        if status in REFUSALS or isinstance(error, errors.HFValidationError):
            at = f" at revision {revision!r}" if revision else ""
            return FileNotFoundError(
                f"{repo} is no local folder, and the Hub offers no such model{at}: check the "
                "spelling, and if it is private or gated, log in with `hf auth login`"
            )
        if offline:
            return ConnectionError(
                f"{repo} is neither a folder nor in the Hub's cache, and {offline} to download it"
            )
        return OSError(f"{repo} is no local folder, and could not be fetched from the Hub: {error}")
