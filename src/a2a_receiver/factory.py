"""Validates a receiver's configuration and constructs its context."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from .agent.config import Agent
from .agent.registry import AgentLookup, AgentRegistry, Agents, index_agents
from .agent.urls import normalize_url
from .binding.registration import run_binding_job
from .binding_cache import BindingCache
from .context import ReceiverContext
from .delivery.deliverer import Handler, run_delivery_job, run_prune_job
from .log import RateLimitedLog
from .poll.poller import run_poll_job
from .push.handler import run_reverify_job
from .runtime.base import AnyCoroutine, Runtime
from .send.cancel import run_cancel_job
from .send.recovery import run_dispatch_job
from .send.search import MessageSearch
from .settings import Settings
from .store.database import Database
from .store.store import Store
from .stream.subscriber import Subscriber
from .task.diagnosis import SLOW_HANDLER_THRESHOLD
from .task.schedule import JobKind
from .transport.messages import Transport
from .validation import validate_namespace
from .worker.job import Job, JobType
from .worker.worker import Worker

type _JobFunction = Callable[[ReceiverContext, Job], AnyCoroutine[None]]
type _BindContext = Callable[[_JobFunction], Callable[[Job], AnyCoroutine[None]]]


@dataclass
class Configuration:
    """The validated constructor arguments of a receiver."""

    url: str | None
    namespace: str
    agents: dict[str, Agent] | AgentLookup
    on_update: Handler | None
    settings: Settings
    background: bool
    opens_streams: bool
    """Whether stream jobs run. They require a worker that keeps running between calls."""

    @classmethod
    def from_arguments(
        cls,
        url: str | None,
        namespace: str | None,
        agents: Agents,
        on_update: Handler | None,
        settings: Settings | None,
        background: bool,
    ) -> Self:
        """Validate the arguments. Raise `TypeError` or `ValueError` if one is invalid."""
        if not isinstance(settings, Settings | None):
            raise TypeError(f"settings must be a Settings instance, not {type(settings).__name__}")
        return cls(
            url=None if url is None else normalize_url(url),
            namespace=validate_namespace(namespace),
            agents=agents if callable(agents) else index_agents(agents),
            on_update=on_update,
            settings=settings or Settings(),
            background=background,
            opens_streams=background,
        )


def create_context(
    configuration: Configuration,
    runtime: Runtime,
    database: Database,
    default_transport: Transport,
) -> ReceiverContext:
    """Return a new context. It performs no I/O, and its worker is not started."""

    def bind_context(function: _JobFunction) -> Callable[[Job], AnyCoroutine[None]]:
        return lambda job: function(context, job)  # The context contains the worker that calls it.

    settings, log = configuration.settings, RateLimitedLog(runtime.monotonic)
    store = Store(runtime, database, configuration.namespace, settings)
    agents = AgentRegistry(runtime, default_transport, configuration.agents, settings)
    bindings = BindingCache(store, agents, settings)
    worker = Worker(
        runtime, store, _build_job_types(configuration, bind_context), settings.lease, log
    )
    context = ReceiverContext(
        runtime, settings, store, agents, bindings, worker, log, configuration.url
    )
    return context


def _build_job_types(
    configuration: Configuration, bind_context: _BindContext
) -> dict[JobKind, JobType]:
    """Return the job types that this process runs, in descending order of priority."""
    settings = configuration.settings
    job_types = {
        JobKind.RECONCILE: JobType(bind_context(run_poll_job), max_per_queue=8, max_per_process=256)
    }
    if configuration.on_update:
        job_types[JobKind.DELIVER] = JobType(
            bind_context(partial(run_delivery_job, handler=configuration.on_update)),
            max_per_queue=settings.max_concurrent_handlers,
            max_per_process=settings.max_concurrent_handlers,
            finishes_on_close=True,
            slow_threshold=SLOW_HANDLER_THRESHOLD,
        )
    job_types[JobKind.CANCEL] = JobType(
        bind_context(run_cancel_job), max_per_queue=4, max_per_process=64
    )
    job_types[JobKind.REVERIFY] = JobType(
        bind_context(run_reverify_job), max_per_queue=4, max_per_process=64
    )
    job_types[JobKind.DISPATCH] = JobType(
        bind_context(partial(run_dispatch_job, search=MessageSearch())),
        max_per_queue=2,
        max_per_process=64,
    )
    if configuration.opens_streams:
        job_types[JobKind.STREAM] = JobType(
            bind_context(Subscriber().subscribe),
            max_per_queue=settings.max_connections // 2,
            max_per_process=256,
            is_long_running=True,
        )
    job_types[JobKind.BIND] = JobType(bind_context(run_binding_job), 2, 64, rate=settings.poll_rate)
    job_types[JobKind.POLL] = JobType(bind_context(run_poll_job), 8, 512, rate=settings.poll_rate)
    job_types[JobKind.PRUNE] = JobType(
        bind_context(run_prune_job), max_per_queue=8, max_per_process=8
    )
    return job_types
