# %% [markdown]
# From arrays to a posterior, in about a minute on a CPU. Run it as a script, or cell by cell.

# %% Your fields: one example in each row. These are fronts of random place, width and height.
import matplotlib.pyplot as plt
import numpy as np

import fdm

rng, x = np.random.default_rng(0), (np.arange(32) + 0.5) / 32
place, width, height = rng.uniform([0.2, 0.02, 4], [0.8, 0.08, 8], (2200, 3)).T[..., None]
curves = 280 + height * np.tanh((x - place) / width) + 0.1 * rng.standard_normal((2200, 32))
fields, held_out = curves[:2000], curves[2000:]

# %% Train, and judge the samples. In a notebook, `report` alone shows the figures too.
model = fdm.fit(fields, max_steps=400)
report = fdm.evaluate(model, held_out, num=200)
print(report)

# %% Measure every fourth cell of a new curve, and draw from its posterior.
truth, seen = held_out[0], np.arange(32) % 4 == 0
observed = np.where(seen, truth + 0.3 * rng.standard_normal(32), np.nan)
ensemble = model.sample(32, observed=observed, noise=0.3)

plt.plot(x, ensemble.T, color="tab:blue", alpha=0.25)
plt.plot(x, truth, color="black", label="truth")
plt.plot(x, observed, "o", color="tab:red", label="observed")
plt.legend()
plt.savefig("posterior.png")

# %% Can such ensembles be trusted? Measure held-out curves in the same way, and compare.
checked = fdm.evaluate(model, held_out, noise=0.3, mask=seen, cases=8, num=16)
print(checked)
model.save("curves.fdm")
