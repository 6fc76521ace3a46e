"""Encrypted federated training that leaves a provable watermark."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from silomark.aggregation.ckks.secret import SiteKey
    from silomark.aggregation.sharing.bgw import Committee
    from silomark.analysis.results import Statistics
    from silomark.errors import SilomarkError
    from silomark.jobs.auditing import audit
    from silomark.jobs.budgeting import budget, ledger
    from silomark.jobs.comparing import compare
    from silomark.jobs.computing import compute_jointly, fit_across, secure_mean, secure_sum
    from silomark.jobs.demonstrating import demo
    from silomark.jobs.deployed.attending import site_status, start_site
    from silomark.jobs.deployed.convening import approve_sites, open_study, remove_site
    from silomark.jobs.deployed.coordinating import coordinator_status, start_coordinator
    from silomark.jobs.deployed.joining import accept_study, join_study
    from silomark.jobs.drafting import init
    from silomark.jobs.drilling import drill
    from silomark.jobs.encrypting import EncryptedModel, decrypt, encrypt, mark_encrypted
    from silomark.jobs.endpoints import Endpoint
    from silomark.jobs.judging import trace, verify
    from silomark.jobs.keys import export_judge_key, inspect_key, protect_key
    from silomark.jobs.marking import create_key, load_weights, mark
    from silomark.jobs.predicting import evaluate, predict
    from silomark.jobs.privatizing import privatize
    from silomark.jobs.querying import Answers, export_queries
    from silomark.jobs.rehearsing import dry_run
    from silomark.jobs.running import train, train_module
    from silomark.jobs.sanitizing import sanitize
    from silomark.jobs.scanning import check_code, scan
    from silomark.jobs.stressing import stress
    from silomark.jobs.surveying import stats
    from silomark.privacy.mechanisms import exponential, gaussian, laplace
    from silomark.report.results import RunReport
    from silomark.schemes.dawn import Dawn
    from silomark.study.loading import load_study, parse_study
    from silomark.watermark.key import OwnerKey
    from silomark.watermark.key_file import load_key, save_key
    from silomark.watermark.verdict import Verdict

__version__ = "0.1.0"

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Loaded on first use, so that `verify` and `--help` never wait for torch.
_HOMES = {
    "aggregation.ckks.secret": ("SiteKey",),
    "aggregation.sharing.bgw": ("Committee",),
    "analysis.results": ("Statistics",),
    "errors": ("SilomarkError",),
    "jobs.auditing": ("audit",),
    "jobs.budgeting": ("budget", "ledger"),
    "jobs.comparing": ("compare",),
    "jobs.computing": ("compute_jointly", "fit_across", "secure_mean", "secure_sum"),
    "jobs.demonstrating": ("demo",),
    "jobs.deployed.attending": ("site_status", "start_site"),
    "jobs.deployed.convening": ("approve_sites", "open_study", "remove_site"),
    "jobs.deployed.coordinating": ("coordinator_status", "start_coordinator"),
    "jobs.deployed.joining": ("accept_study", "join_study"),
    "jobs.drafting": ("init",),
    "jobs.drilling": ("drill",),
    "jobs.encrypting": ("EncryptedModel", "decrypt", "encrypt", "mark_encrypted"),
    "jobs.endpoints": ("Endpoint",),
    "jobs.judging": ("trace", "verify"),
    "jobs.keys": ("export_judge_key", "inspect_key", "protect_key"),
    "jobs.marking": ("create_key", "load_weights", "mark"),
    "jobs.predicting": ("evaluate", "predict"),
    "jobs.privatizing": ("privatize",),
    "jobs.querying": ("Answers", "export_queries"),
    "jobs.rehearsing": ("dry_run",),
    "jobs.running": ("train", "train_module"),
    "jobs.sanitizing": ("sanitize",),
    "jobs.scanning": ("check_code", "scan"),
    "jobs.stressing": ("stress",),
    "jobs.surveying": ("stats",),
    "privacy.mechanisms": ("exponential", "gaussian", "laplace"),
    "report.results": ("RunReport",),
    "schemes.dawn": ("Dawn",),
    "study.loading": ("load_study", "parse_study"),
    "watermark.key": ("OwnerKey",),
    "watermark.key_file": ("load_key", "save_key"),
    "watermark.verdict": ("Verdict",),
}

__all__ = [
    "Answers",
    "Committee",
    "Dawn",
    "EncryptedModel",
    "Endpoint",
    "OwnerKey",
    "RunReport",
    "SilomarkError",
    "SiteKey",
    "Statistics",
    "Verdict",
    "accept_study",
    "approve_sites",
    "audit",
    "budget",
    "check_code",
    "compare",
    "compute_jointly",
    "coordinator_status",
    "create_key",
    "decrypt",
    "demo",
    "drill",
    "dry_run",
    "encrypt",
    "evaluate",
    "exponential",
    "export_judge_key",
    "export_queries",
    "fit_across",
    "gaussian",
    "init",
    "inspect_key",
    "join_study",
    "laplace",
    "ledger",
    "load_key",
    "load_study",
    "load_weights",
    "mark",
    "mark_encrypted",
    "open_study",
    "parse_study",
    "predict",
    "privatize",
    "protect_key",
    "remove_site",
    "sanitize",
    "save_key",
    "scan",
    "secure_mean",
    "secure_sum",
    "site_status",
    "start_coordinator",
    "start_site",
    "stats",
    "stress",
    "trace",
    "train",
    "train_module",
    "verify",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"silomark.{module}"), name)
    raise AttributeError(f"module 'silomark' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
