"""Artifact comparison, fallback assembly and preview deduplication.

A task's result comes from the agent's snapshots. A chunk has no index: equal chunks are not
duplicates, a lost chunk is undetectable, and a snapshot may include chunks that are still in
flight. Chunks are therefore delivered as previews and never appended to a snapshot.
"""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct, field

from ..settings import KIB
from ..state_machine import compute_digest
from ..wire.models import Artifact, ArtifactUpdate, Part
from .values import Source

_PLACEHOLDER_TASK_ID = "-"
"""The task ID of a locally built chunk. The store associates a chunk with its task by key."""


def build_chunk(artifact: Artifact, parts: Iterable[Part], *, append: bool) -> ArtifactUpdate:
    return ArtifactUpdate(
        task_id=_PLACEHOLDER_TASK_ID, artifact=_replace_parts(artifact, parts), append=append
    )


def diff_artifacts(
    before: Iterable[Artifact], after: Iterable[Artifact]
) -> Iterator[ArtifactUpdate]:
    """Yield the chunks that transform the artifacts `before` into `after`."""
    before_by_id = group_by_id(before)
    for artifact_id, artifact in group_by_id(after).items():
        previous = before_by_id.get(artifact_id)
        if previous and starts_with_parts(artifact, previous):
            if new_parts := artifact.parts[len(previous.parts) :]:
                yield build_chunk(artifact, new_parts, append=True)
        else:
            yield build_chunk(artifact, artifact.parts, append=False)


def is_snapshot_outdated(snapshot: Iterable[Artifact], stored: Iterable[Artifact]) -> bool:
    """Return True if `stored` contains all the content of `snapshot`, and more."""
    snapshot_by_id, stored_by_id = group_by_id(snapshot), group_by_id(stored)
    return _compute_size(snapshot_by_id) < _compute_size(stored_by_id) and all(
        artifact_id in stored_by_id and starts_with_parts(stored_by_id[artifact_id], artifact)
        for artifact_id, artifact in snapshot_by_id.items()
    )


def assemble_fallback_artifacts(
    stored: Iterable[Artifact], chunks: Iterable[ArtifactUpdate]
) -> tuple[Artifact, ...]:
    """Return artifacts built from `stored` and `chunks`, for use when no snapshot is available.

    For each artifact, its chunks are used unless the stored version has more parts.
    """
    assembled_by_id: dict[str, tuple[Artifact, list[Part]]] = {}
    for chunk in chunks:
        artifact = chunk.artifact
        if not chunk.append or artifact.artifact_id not in assembled_by_id:
            assembled_by_id[artifact.artifact_id] = artifact, []
        assembled_by_id[artifact.artifact_id][1].extend(artifact.parts)
    artifacts_by_id = group_by_id(stored)
    for artifact_id, (first_artifact, parts) in assembled_by_id.items():
        stored_artifact = artifacts_by_id.get(artifact_id)
        if stored_artifact is None or len(parts) >= len(stored_artifact.parts):
            artifacts_by_id[artifact_id] = _replace_parts(first_artifact, parts)
    return tuple(artifacts_by_id.values())


def group_by_id(artifacts: Iterable[Artifact]) -> dict[str, Artifact]:
    """Merge `artifacts` that share an ID. An artifact without an ID is keyed by its index."""
    groups: dict[str, list[Artifact]] = {}
    for index, artifact in enumerate(artifacts):
        groups.setdefault(artifact.artifact_id or f"#{index}", []).append(artifact)
    return {
        artifact_id: _replace_parts(group[0], [*artifact.parts for artifact in group])
        for artifact_id, group in groups.items()
    }


def _replace_parts(artifact: Artifact, parts: Iterable[Part]) -> Artifact:
    return artifact.model_copy(update={"parts": tuple(parts)})


def starts_with_parts(artifact: Artifact, prefix: Artifact) -> bool:
    return artifact.parts[: len(prefix.parts)] == prefix.parts


def _compute_size(artifacts: dict[str, Artifact]) -> int:
    return sum(1 + len(artifact.parts) for artifact in artifacts.values())


_MAX_TRACKED_ARTIFACTS = 32
_MIN_LONG_TEXT_LENGTH = 1 * KIB
_SNAPSHOT_SOURCE = "snapshot"


class Previews(Struct, omit_defaults=True):
    """Tracks which parts of a task's artifacts have been emitted as preview updates."""

    part_counts: dict[str, dict[str, int]] = field(default_factory=dict, name="parts_seen")
    """For each recent artifact, the number of parts received from each source."""
    may_have_gaps: bool = field(default=False, name="chunked")
    """The received chunks may have gaps, so a snapshot cannot be diffed against them."""
    long_text_digests: dict[str, tuple[int, str]] = field(default_factory=dict, name="long_texts")
    """The length and digest of each recent artifact last received as a single long text part."""

    @property
    def has_chunks(self) -> bool:
        """Whether any chunk has been received from the agent."""
        return self.may_have_gaps or any(
            Source.STREAM in counts for counts in self.part_counts.values()
        )

    def filter_chunk(
        self, chunk: ArtifactUpdate, source: Source, stored: Callable[[], Iterable[Artifact]]
    ) -> ArtifactUpdate | None:
        """Count `chunk` and return its preview, or None if another source delivered it first.

        `stored` returns the stored artifacts, and is called only if they are needed.
        """
        self.may_have_gaps |= source is not Source.STREAM
        counts = self._get_part_counts(chunk.artifact)
        if (
            _SNAPSHOT_SOURCE in counts
            and not chunk.append
            and counts.get(source, 0) in (0, counts[_SNAPSHOT_SOURCE])
        ):
            stored_artifact = group_by_id(stored()).get(chunk.artifact.artifact_id)
            if not (stored_artifact and starts_with_parts(stored_artifact, chunk.artifact)):
                # The chunk replaces the snapshot's artifact, so it is not a duplicate.
                del counts[_SNAPSHOT_SOURCE]
        max_other_count = max(
            [count for other_source, count in counts.items() if other_source != source], default=-1
        )
        # A source whose first chunk is an append continues from the other sources' count.
        start_index = counts.get(source, max(max_other_count, 0) if chunk.append else 0)
        counts[source] = start_index + len(chunk.artifact.parts)
        is_new = counts[source] > max_other_count or (
            start_index == max_other_count and not chunk.artifact.parts
        )
        return self._strip_repeated_prefix(chunk) if is_new else None

    def diff_snapshot(
        self, before: Iterable[Artifact], after: Iterable[Artifact]
    ) -> list[ArtifactUpdate]:
        """Return chunks for the content of `after` that has not been previewed."""
        if self.may_have_gaps:
            return []
        before_by_id, chunks = group_by_id(before), list[ArtifactUpdate]()
        for artifact_id, artifact in group_by_id(after).items():
            counts = self._get_part_counts(artifact)
            streamed_count = counts.get(Source.STREAM, 0)
            if streamed_count <= counts.get(_SNAPSHOT_SOURCE, 0):
                chunks += diff_artifacts(
                    [before_by_id[artifact_id]] if artifact_id in before_by_id else [], [artifact]
                )
            elif new_parts := artifact.parts[streamed_count:]:
                chunks.append(build_chunk(artifact, new_parts, append=True))
            counts[_SNAPSHOT_SOURCE] = len(artifact.parts)
        return list(map(self._strip_repeated_prefix, chunks))

    def start_stream(self, artifacts: Iterable[Artifact]) -> None:
        """Initialize the stream's part counts from the `artifacts` of its first snapshot."""
        for artifact in group_by_id(artifacts).values():
            self._get_part_counts(artifact)[Source.STREAM] = len(artifact.parts)

    def _get_part_counts(self, artifact: Artifact) -> dict[str, int]:
        counts = self.part_counts.setdefault(artifact.artifact_id, {})
        if len(self.part_counts) > _MAX_TRACKED_ARTIFACTS:
            oldest_id = next(iter(self.part_counts))
            self.may_have_gaps |= Source.STREAM in self.part_counts.pop(oldest_id)
            self.long_text_digests.pop(oldest_id, None)
        return counts

    def _strip_repeated_prefix(self, chunk: ArtifactUpdate) -> ArtifactUpdate:
        """Return only the new suffix if `chunk` resends a long text with more text appended.

        Otherwise the size of the stored updates would be quadratic in the length of the text.
        """
        artifact = chunk.artifact
        last_length, last_digest = self.long_text_digests.pop(artifact.artifact_id, (0, ""))
        if chunk.append or len(artifact.parts) != 1:
            return chunk
        if len(text := artifact.parts[0].text or "") < _MIN_LONG_TEXT_LENGTH:
            return chunk
        self.long_text_digests[artifact.artifact_id] = len(text), compute_digest(text)
        if not last_length or compute_digest(text[:last_length]) != last_digest:
            return chunk
        suffix: Part = artifact.parts[0].model_copy(update={"text": text[last_length:]})
        suffix_chunk = build_chunk(artifact, [suffix], append=True)
        return suffix_chunk.model_copy(update={"last_chunk": chunk.last_chunk})
