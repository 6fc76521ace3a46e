"""FLARE's admin, as a process: it keeps one job going for each listed site that is connected."""

import sys
import time
from pathlib import Path
from typing import Any

from nvflare.fuel.flare_api.flare_api import new_secure_session

from silomark.engines.flare.kits import ADMIN, write_job

_LOGIN_SECONDS = 120.0


def _is_over(session: Any, job: str) -> bool:
    return bool(session.get_job_meta(job)["status"].startswith("FINISHED"))


def keep_jobs_going(workspace: Path, sites: list[str]) -> None:
    session = new_secure_session(ADMIN, str(workspace), timeout=_LOGIN_SECONDS)
    folders = {site: write_job(workspace / "jobs" / site, site) for site in sites}
    jobs: dict[str, str] = {}
    while True:
        for site in {client.name for client in session.get_connected_client_list()} & set(sites):
            if site not in jobs or _is_over(session, jobs[site]):
                jobs[site] = session.submit_job(str(folders[site]))
        time.sleep(1 + len(jobs) / 10)


if __name__ == "__main__":
    keep_jobs_going(Path(sys.argv[1]), sys.argv[2:])
