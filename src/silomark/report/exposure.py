"""What each party can see, in words. The report and the dry run both show it."""

from silomark.study.settings import Study

PROTECTION = {
    "masked": "masked",
    "shares": "secret-shared",
    "ckks": "encrypted with CKKS",
    "plain": "NOT encrypted",
}


def guarantee(study: Study, has_patients: bool) -> str | None:
    if (privacy := study.privacy) is None:
        return None
    unit = "site" if privacy.level == "site" else "patient at a site" if has_patients else "row"
    return (
        f"Differentially private for each {unit}, at epsilon {privacy.epsilon:g} and delta "
        f"{privacy.delta:g}. That covers the model, the scaling and the pooled metrics, which are "
        "noisy. The schema and each site's numbers of rows and patients are taken as public."
    )


def exposure(
    mode: str, method: str | None, sites_per_round: int, *, private: bool
) -> dict[str, str]:
    """`method` is None without a watermark."""
    pilot = ", each site's one pilot reading a round" if method == "additive" else ""
    public = (
        f"The study and its schema, the starting model, each site's number of training rows and "
        f"timings{pilot}, and the pooled, rounded metrics."
    )
    site = "Its own rows, its copy of the model in the rounds it takes part in, pooled column "
    site += "statistics and pooled test counts. Never the owner key."
    if sites_per_round == 2:
        site += " With two sites in a round, it can work out the other's update."
    if method == "projection":
        site += " A site that breaks the protocol can learn and erase a projection mark."
    if mode == "plain":
        coordinator = "Every site's update, column statistics and test counts, and the model. "
        together = "The same, and that site's rows."
    else:
        coordinator = (
            "Ciphertext only for updates, statistics and the trained model. In the clear: "
        )
        public = public[0].lower() + public[1:]
        together = (
            "Every site's update, statistics and test counts, since sites share one key."
            if mode == "ckks"
            else "The sums, and so the unmarked model. No other site's own update or statistics."
        )
    return {
        "The coordinator": coordinator + public,
        "Each site": site,
        "The coordinator and one site together": together,
        "Whoever gets the model file": (
            "The weights, the schema and the pooled means and deviations. "
            + (
                "All are within the study's epsilon."
                if private
                else "Without differential privacy, a model can reveal facts about its rows."
            )
        ),
    }
