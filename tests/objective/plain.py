"""The objective's plain twin: the documented formulas, one valid token at a time, with no masks to get wrong."""

import math
from random import Random

import numpy
import torch
from scipy.special import rel_entr


def exp(x):
    return torch.exp(x if x <= 20 else x.new_tensor(20.0))


def mean(values):
    return sum(values) / len(values) if values else torch.tensor(0.0, dtype=torch.float64)


def plain_loss(o, logps, mask, advantages, old_logps, ref_logps, entropies, sampling_logps, is_weights=None):
    """`o` is read only for its options."""
    rows = [(i, mask[i].nonzero()[:, 0].tolist()) for i in range(len(mask)) if mask[i].any()]
    all_entropies = [entropies[i, t] for i, ts in rows for t in ts]
    if not rows:
        return logps.new_zeros(())
    cut = numpy.quantile([h.item() for h in all_entropies], round(1 - o.top_entropy_quantile, 9)) - 1e-13

    total, picked = 0, picks(o, rows, logps.detach(), old_logps, advantages)
    for i, ts in rows:
        p, old, ref, s = (x[i, ts] for x in (logps, old_logps, ref_logps, sampling_logps))
        a = advantages[i, ts] if advantages.ndim == 2 else advantages[i].repeat(len(ts))
        kept = entropies[i, ts] >= cut
        z = log_ratios(o.importance_sampling_level, p, old)
        given = None if is_weights is None else is_weights[i, ts] if is_weights.ndim == 2 else is_weights[i]
        w, pooled_w = weights(o, old, s, given)
        drift = (s - p).nan_to_num(0).mean()
        share = {
            "sequence_mean": 1 / (len(rows) * len(ts)),
            "token_mean": 1 / len(all_entropies),
            "constant": 1 / (len(rows) * (o.max_completion_length or 1)),
            "sequence_sum": 1 / len(rows),
        }[o.aggregation]
        for t in range(len(ts)):
            loss = (
                gmpo(o, z, a, kept, t)
                if o.surrogate == "gmpo"
                else surrogate(o, z[t], p[t], old[t], a[t], pooled_w[t], (i, ts[t]) in picked) * kept[t]
            )
            if o.surrogate != "vespo":
                loss = loss * w[t]
            if o.off_policy_mask_threshold is not None and a[t] < 0 and drift > o.off_policy_mask_threshold:
                loss = loss * 0
            total = total + share * (loss + o.beta * kl(o, p[t], old[t], ref[t]))
    return total - o.entropy_coef * mean([h for h in all_entropies if h >= cut])


def log_ratios(level, p, old):
    d = p - old
    return {
        "token": d,
        "sequence": d.mean().repeat(len(d)),
        "sequence_token": d.mean().detach() + p - p.detach(),
        "sequence_sum": d.sum().repeat(len(d)),
    }[level]


def weights(o, old, s, given):
    factors = [] if given is None else [given]
    if mode := o.sampler_correction_mode:
        gap = (old - s).nan_to_num(0)
        raw = gap.exp() if mode.startswith("token") else gap.sum().exp()
        bounded = raw.clamp(o.sampler_correction_clip_min or 0, o.sampler_correction_clip_max)
        factors.append(bounded if mode.endswith("truncate") else raw * (raw == bounded))
    w = pooled = torch.ones_like(old)
    for factor in factors:
        w = w * factor
        if factor.ndim == 1 and o.importance_sampling_level != "token":
            factor = factor.prod() ** (1 if o.importance_sampling_level == "sequence_sum" else 1 / len(old))
        pooled = pooled * factor
    return w, pooled


def upper(o):
    return o.epsilon if o.epsilon_high is None else o.epsilon_high


def picks(o, rows, logps, old_logps, advantages):
    """The (row, place) pairs that clip_cov or kl_cov treats apart."""
    if o.surrogate not in ("clip_cov", "kl_cov"):
        return []
    a = {(i, t): advantages[i, t] if advantages.ndim == 2 else advantages[i] for i, ts in rows for t in ts}
    mean_a, mean_p = mean(list(a.values())), mean([logps[at] for at in a])
    cov = {at: (a[at] - mean_a) * (logps[at] - mean_p) for at in a}
    count = max(int(getattr(o, f"{o.surrogate}_ratio") * len(a) + 1e-9), 1)
    if o.surrogate == "kl_cov":
        return sorted(cov, key=lambda at: -cov[at])[:count]
    candidates = []
    for i, ts in rows:
        for t, z in zip(ts, log_ratios(o.importance_sampling_level, logps[i, ts], old_logps[i, ts]), strict=True):
            clipped = (a[i, t] > 0 and exp(z) > 1 + upper(o)) or (a[i, t] < 0 and exp(z) < 1 - o.epsilon)
            if not clipped and o.clip_cov_lb < cov[i, t] < o.clip_cov_ub:
                candidates.append((i, t))
    return Random(f"{len(candidates)}/{len(a)}").sample(candidates, min(count, len(candidates)))


def dppo_stops(o, p, old, a):
    new, before = math.exp(p.item()), math.exp(old.item())
    distance = abs(new - before)
    if o.surrogate == "dppo_kl":
        distance = rel_entr(before, new) + rel_entr(max(1 - before, 0), max(1 - new, 0))
    return new > before and distance > upper(o) if a > 0 else new < before and distance > o.epsilon


def surrogate(o, z, p, old, a, w, picked):
    rho = exp(z)
    if o.surrogate == "ppo":
        return -a * (min(rho, 1 + upper(o)) if a >= 0 else min(max(rho, 1 - o.epsilon), o.delta or float("inf")))
    if o.surrogate == "clip_cov":
        return -a * (min(rho, 1 + upper(o)) if a >= 0 else max(rho, 1 - o.epsilon)) * (not picked)
    if o.surrogate == "kl_cov":
        return -a * rho + o.kl_cov_coef * abs(z) * picked
    if o.surrogate in ("dppo_tv", "dppo_kl"):
        return -a * p * min(rho.item(), o.dppo_weight_max) * (not dppo_stops(o, p, old, a))
    if o.surrogate == "topr":
        return -a * p * (1 if a > o.topr_threshold else min(rho.item(), 1))
    if o.surrogate == "opmd":
        return -a * p / (1 + o.opmd_tau)
    if o.surrogate == "cispo":
        return -a * p * min(max(rho.item(), o.cispo_weight_min), o.cispo_weight_max)
    if o.surrogate == "sapo":
        tau = o.sapo_temperature_pos if a > 0 else o.sapo_temperature_neg
        return -a * 4 / tau * torch.sigmoid(tau * (rho - 1))
    if o.surrogate == "vespo":
        k, decay = (o.vespo_k_pos, o.vespo_lambda_pos) if a >= 0 else (o.vespo_k_neg, o.vespo_lambda_neg)
        weight = (rho * w).detach()
        return -a * p * weight**k * exp(decay * (1 - weight))
    return -a * (rho if o.surrogate == "importance_sampling" else p)


def gmpo(o, z, a, kept, t):
    high = upper(o)
    clipped = [
        min(z[u], z.new_tensor(high)) if a[u] > 0 else max(z[u], z.new_tensor(-o.epsilon)) if a[u] < 0 else z[u] * 0
        for u in range(len(z))
        if kept[u]
    ]
    return -a[t] * exp(mean(clipped))


def kl(o, p, old, ref):
    x, r = ref - p, exp(p - old) if o.use_bias_correction_kl else p.new_tensor(1.0)
    return {"k1": r * -x, "k2": r.detach() * x**2 / 2, "k3": r * (exp(x) - x - 1)}[o.kl_estimator]
