"""A marimo notebook, in SQL, on simulated data. Open it with `marimo edit examples/notebook.py`."""

import marimo

app = marimo.App()


@app.cell
def _():
    import duckdb
    import marimo as mo

    import cfsql
    from cfsql import demo

    con = duckdb.connect()
    cfsql.install(con)
    con.from_arrow(demo.simulate().to_arrow()).create("icu")
    mo.md(
        """
        # Would the catheter help the registry's patients?

        `icu` is **simulated**: a trial (`trial = 1`) beside a registry. The trial's patients are
        younger. Weighting by bands of age makes its treated arm look like the registry.
        """
    )
    return cfsql, con, mo


@app.cell
def _(con, mo):
    balance = mo.sql(
        """
        FROM cf_balance('icu', {'age': age, 'sbp': sbp, 'ventilated': ventilated},
                        treatment := catheter, under := 1, trial := trial,
                        covariates := least(floor(age / 5), 17))
        """,
        engine=con,
    )
    return (balance,)


@app.cell
def _(con, mo):
    effect = mo.sql(
        """
        FROM cf_effect('icu', died, catheter, under := 1, versus := 0, trial := trial,
                       covariates := least(floor(age / 5), 17))
        """,
        engine=con,
    )
    return (effect,)


@app.cell
def _(cfsql, con, mo):
    study = cfsql.Study(
        "icu",
        con=con,
        outcome="died",
        treatment="catheter",
        source="trial",
        covariates=["spline(age, 3)", "ventilated"],
    )
    published = study.publish("pac")
    mo.vstack(
        [mo.md("Continuous covariates need a regression. Publish it, and query it."), published]
    )
    return (published,)


@app.cell
def _(con, mo, published):
    risks = mo.sql(
        """
        SELECT under, sum(m1) / sum(t) AS risk FROM pac.masses GROUP BY under ORDER BY under
        """,
        engine=con,
    )
    return (risks,)


if __name__ == "__main__":
    app.run()
