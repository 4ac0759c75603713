"""Where a job runs."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field

from pipeline.settings.base import SettingsGroup


class QueueSettings(BaseModel):
    """The `[cluster]` table. Its other keys go to dask-jobqueue as they are."""

    model_config = ConfigDict(extra="allow", frozen=True)

    kind: Literal["slurm", "pbs", "sge", "lsf", "oar", "moab", "htcondor", "local"] = "slurm"
    jobs: int = Field(1, ge=1, le=10_000)
    # The timeout for having no worker. A day is a heuristic, as a busy queue can take hours.
    wait_minutes: float = Field(1440, gt=0)


class ClusterSettings(SettingsGroup):
    """Of `client`, `scheduler`, `workers` and `cluster`, the first that is given counts."""

    client: Any = Field(None, description="A Dask client. Default: the caller's default client, if any.")
    scheduler: str | None = Field(
        None, description="A Dask scheduler's address or scheduler file. Default: run in this process."
    )
    workers: int | None = Field(
        None, ge=1, le=1024, description="Run on this many local processes. Default: one thread a core."
    )
    cluster: QueueSettings | None = Field(None, description="Workers to start through a job queue.")
    memory: ByteSize | None = Field(
        None, gt=0, description="The most memory to use here, such as 4GB. Default: all that is allotted."
    )
    dashboard: str | None = Field(
        None,
        pattern=r"^[\w.-]*:?\d+$",
        description="The dashboard's PORT on loopback, or its HOST:PORT. Default: a free port on loopback.",
    )
    performance_report: Path | None = Field(None, description="Save Dask's report of the job as HTML.")

    @property
    def has_remote_workers(self) -> bool:
        """True if the workers are not this job's own threads or local processes."""
        return bool(self.client or self.scheduler or (self.cluster and not self.workers))

    @property
    def requires_dask(self) -> bool:
        """True if a setting needs Dask, however small the job is."""
        return bool(self.has_remote_workers or self.workers or self.dashboard or self.performance_report)


class RunSettings(ClusterSettings):
    """Where a job runs, and whether it may replace outputs."""

    overwrite: bool = Field(default=False, description="Replace an output that already exists.")
