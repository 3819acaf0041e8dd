"""The ops' definitions as float64 loops over Python lists, sharing nothing with the package.

A batch is a list of rows, and a row a list of its unmasked tokens.
"""

import math
import statistics
from decimal import Decimal


def gae(rewards, values, gamma, lam, value_after=0.0):
    """The advantages of one response."""
    advantages, advantage, next_value = [], 0.0, value_after
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def rollout_gae(rewards, values, next_values, terminated, truncated, gamma, lam):
    advantages = [0.0] * len(rewards)
    for t in reversed(range(len(rewards))):
        advantages[t] = rewards[t] + (0 if terminated[t] else gamma * next_values[t]) - values[t]
        if not (terminated[t] or truncated[t] or t == len(rewards) - 1):
            advantages[t] += gamma * lam * advantages[t + 1]
    return advantages


def vtrace(steps, max_rho=1, max_c=1, max_advantage_rho=None):
    """(advantages, z), of tuples (reward, value, next value, log-ratio, both flags, gamma, lam)."""
    advantages, zs, z = [], [], 0.0
    for reward, value, next_value, log_ratio, terminated, truncated, gamma, lam in reversed(steps):
        delta, rho = reward + (0 if terminated else gamma * next_value) - value, math.exp(log_ratio)
        trace = 0 if terminated or truncated else gamma * lam * z
        z = min(rho, max_rho) * delta + min(rho, max_c) * trace
        advantages.append(min(rho, max_advantage_rho or max_rho) * (delta + trace))
        zs.append(z)
    return advantages[::-1], zs[::-1]


def reverse_scan(terms, factors):
    zs = [0.0]
    for term, factor in zip(reversed(terms), reversed(factors), strict=True):
        zs.append(term + (factor * zs[-1] if factor else 0))
    return zs[:0:-1]


def group_advantages(scores, ids, baseline="mean", scale="group", eps=1e-6):
    def advantage(i):
        group = [x for x, other in zip(scores, ids, strict=True) if other == ids[i]]
        if len(group) == 1:
            return 0
        others = math.fsum([*group, -scores[i]]) / (len(group) - 1)
        centred = scores[i] - (statistics.fmean(group) if baseline == "mean" else others)
        spread = statistics.stdev(group) if scale == "group" else of_batch
        return centred / (1 if scale == "none" else spread + eps)

    of_batch = statistics.stdev(scores) if len(scores) > 1 else 0
    return [advantage(i) for i in range(len(scores))]


def whiten(xs, keep_mean=False, correction=1, eps=1e-8):
    if not xs:
        return []
    mean = math.fsum(xs) / len(xs)
    divisor = len(xs) - correction
    variance = math.fsum((x - mean) ** 2 for x in xs) / divisor if divisor > 0 else 0
    return [(x - mean) / math.sqrt(variance + eps) + (mean if keep_mean else 0) for x in xs]


def exp_excess(x):
    """exp(x) - 1 - x, in 28 digits where float64 would cancel."""
    if abs(x) > 1e-3:
        return math.expm1(x) - x
    return float(Decimal(x).exp() - 1 - Decimal(x))


def kl(estimator, d):
    """(value, derivative)."""
    if estimator == "k3":
        return exp_excess(-d), -math.expm1(-d)
    return {"k1": (d, 1), "k2": (d * d / 2, d), "abs": (abs(d), (d > 0) - (d < 0))}[estimator]


# Each loss gives one token's (term, derivative, statistics).


def masked_reduce(x):
    return x, 1, {}


def masked_kl(logprob, ref, estimator="k3", gradient=None, clamp=None):
    value, derivative = kl(estimator, logprob - ref)
    if clamp is not None and abs(value) > clamp:
        value, derivative = math.copysign(clamp, value), 0
    return value, kl(gradient, logprob - ref)[1] if gradient else derivative, {}


def ppo_loss(logprob, old, advantage, weight=1, clip=0.2, clip_high=None, dual_clip=None):
    log_ratio = min(max(logprob - old, -20), 20)
    ratio = math.exp(log_ratio)
    high = clip if clip_high is None else clip_high
    plain, limited = -advantage * ratio, -advantage * min(max(ratio, 1 - clip), 1 + high)
    term = max(plain, limited)
    capped = dual_clip is not None and advantage < 0 and term > -advantage * dual_clip
    if capped:
        term = -advantage * dual_clip
    flat = limited > plain or capped or abs(logprob - old) > 20
    stats = {
        "clip_fraction": limited > plain,
        "dual_clip_fraction": capped,
        "approx_kl": exp_excess(log_ratio),
        "mean_log_ratio": log_ratio,
    }
    return term * weight, 0 if flat else plain * weight, stats


def limited(log_ratio):
    return min(max(log_ratio, -20), 20)


def _policy(term, derivative, weight, clipped, d):
    stats = {"approx_kl": exp_excess(limited(d)), "mean_log_ratio": limited(d)}
    return term * weight, derivative * weight, {"clip_fraction": clipped, **stats}


def gspo_loss(logprob, old, advantage, weight=1, *, row_mean, **clips):
    term, derivative, stats = ppo_loss(row_mean, 0, advantage, **clips)
    return _policy(term, derivative, weight, stats["clip_fraction"], logprob - old)


def cispo_loss(logprob, old, advantage, weight=1, *, max_ratio, min_ratio=0):
    ratio = math.exp(limited(logprob - old))
    derivative = -advantage * min(max(ratio, min_ratio), max_ratio)
    clamped = not min_ratio <= ratio <= max_ratio
    return _policy(derivative * logprob, derivative, weight, clamped, logprob - old)


def sapo_loss(logprob, old, advantage, weight=1, tau_positive=1, tau_negative=1.05):
    tau, ratio = tau_positive if advantage > 0 else tau_negative, math.exp(limited(logprob - old))
    odds = math.exp(-tau * (ratio - 1))
    derivative = -advantage * 4 * odds / (1 + odds) ** 2 * ratio * (abs(logprob - old) <= 20)
    return _policy(-advantage * 4 / tau / (1 + odds), derivative, weight, False, logprob - old)


def dppo_loss(
    logprob, old, advantage, weight=1, clip=0.2, clip_high=None, divergence="tv", max_ratio=None
):
    p, q = math.exp(logprob), math.exp(old)
    distance = abs(p - q)
    if divergence == "kl":
        distance = q * (old - logprob) + (1 - q) * math.log((1 - q + 1e-8) / (1 - p + 1e-8))
    high = clip if clip_high is None else clip_high
    dropped = p > q and distance > high if advantage > 0 else p < q and distance > clip
    ratio = min(math.exp(limited(logprob - old)), max_ratio or math.inf)
    derivative = 0 if dropped else -advantage * ratio
    return _policy(derivative * logprob, derivative, weight, dropped, logprob - old)


def value_loss(value, old, target, clip=0.2):
    plain = (value - target) ** 2
    limited = plain if clip is None else (min(max(value, old - clip), old + clip) - target) ** 2
    clipped = limited > plain
    return max(plain, limited) / 2, 0 if clipped else value - target, {"clip_fraction": clipped}


def log_softmax(logits, temperature):
    """Of a list. The largest entry is kept out of the sum, so that 1 - p stays accurate."""
    top = logits.index(max(logits))
    centred = [(x - logits[top]) / temperature for x in logits]
    log_sum = math.log1p(math.fsum(math.exp(z) for i, z in enumerate(centred) if i != top))
    return [z - log_sum for z in centred]


def token_logprobs(logits, token, temperature):
    """(log-prob, entropy, each one's derivatives by the logits)."""
    log_p = log_softmax(logits, temperature)
    entropy = -math.fsum(math.exp(x) * x for x in log_p if x > -math.inf)
    grad_logprob = [-math.exp(x) / temperature for x in log_p]
    grad_logprob[token] = -math.expm1(log_p[token]) / temperature
    grad_entropy = [
        -math.exp(x) * (x + entropy) / temperature if x > -math.inf else 0 for x in log_p
    ]
    return log_p[token], entropy, grad_logprob, grad_entropy


def output_layer(logits, tokens, upstream, support=None, temperature=1, scale=1, softcap=None):
    """(log-probs of `tokens`, entropy, the gradient of both given `upstream`, its terms' size).

    `upstream` has a number for each token, and last the entropy's.
    """
    derivatives = [scale] * len(logits)
    logits = [scale * x for x in logits]
    if softcap:
        logits = [x if x == -math.inf else softcap * math.tanh(x / softcap) for x in logits]
        derivatives = [scale * max(1 - (x / softcap) ** 2, 0) for x in logits]
    _, entropy, _, grad_entropy = token_logprobs(logits, logits.index(max(logits)), temperature)
    p = [math.exp(x) * (1 + entropy) / temperature for x in log_softmax(logits, temperature)]
    gradient = [upstream[-1] * x for x in grad_entropy]
    size = [abs(upstream[-1]) * (abs(x) + y) for x, y in zip(grad_entropy, p, strict=True)]
    if support is not None:
        named = {*support, *tokens}
        logits = [x if i in named else -math.inf for i, x in enumerate(logits)]
    logprobs = [0.0] * len(tokens)
    for k, token in enumerate(tokens):
        if token != -1:
            logprobs[k], _, own, _ = token_logprobs(logits, token, temperature)
            gradient = [g + upstream[k] * x for g, x in zip(gradient, own, strict=True)]
            size = [g + abs(upstream[k] * x) for g, x in zip(size, own, strict=True)]
    gradient = [g * derivative for g, derivative in zip(gradient, derivatives, strict=True)]
    return logprobs, entropy, gradient, [scale * x for x in size]


def exact_kl(logits, ref_logits, temperature):
    """(KL, the same sum of absolute terms, derivatives by the logits, the probabilities)."""
    pairs = zip(log_softmax(logits, temperature), log_softmax(ref_logits, temperature), strict=True)
    terms = [(math.exp(x), x - y) if math.exp(x) > 0 else (0, 0) for x, y in pairs]
    kl = math.fsum(p * d for p, d in terms)
    derivatives = [p * (d - kl) / temperature for p, d in terms]
    return kl, math.fsum(p * abs(d) for p, d in terms), derivatives, [p for p, _ in terms]


def row_weights(counts, reduction, normalizer=None):
    """What each row's terms are multiplied by, given the rows' numbers of tokens."""
    if reduction in ("none", "sum"):
        return [1.0] * len(counts)
    denominator = sum(counts) if reduction == "token_mean" else sum(n > 0 for n in counts)
    if normalizer is not None:
        denominator = normalizer
    if denominator == 0:
        return [0.0] * len(counts)
    return [
        1 / denominator / (max(n, 1) if reduction == "seq_mean_token_mean" else 1) for n in counts
    ]


def divergence(logits, teacher_logits, kind, beta=0.5, temperature=1, **softmaxes):
    """(its value, the same sum of absolute terms, derivatives by the logits, their sizes)."""

    def side(logits, scale, cap):
        logits = [scale * x for x in logits]
        if cap:
            logits = [x if x == -math.inf else cap * math.tanh(x / cap) for x in logits]
        chain = [scale / temperature * (max(1 - (x / cap) ** 2, 0) if cap else 1) for x in logits]
        return log_softmax(logits, temperature), chain

    scale, cap = softmaxes.get("scale", 1), softmaxes.get("softcap")
    log_p, chain = side(logits, scale, cap)
    log_q, _ = side(
        teacher_logits, softmaxes.get("teacher_scale", 1), softmaxes.get("teacher_softcap")
    )
    p, q = ([math.exp(x) for x in logs] for logs in (log_p, log_q))
    log_m = [math.log((1 - beta) * a + beta * b or 1) for a, b in zip(p, q, strict=True)]

    def ratios(first, second):
        return [x - y if math.exp(x) > 0 else 0 for x, y in zip(first, second, strict=True)]

    # The weights of the student's and the teacher's terms, and what each is compared with.
    weights, others = {
        "reverse_kl": ((1, 0), (log_q, log_q)),
        "forward_kl": ((0, 1), (log_p, log_p)),
        "jsd": ((1 - beta, beta), (log_m, log_m)),
    }[kind]
    of_p, of_q = ratios(log_p, others[0]), ratios(log_q, others[1])
    terms = [weights[0] * a * d for a, d in zip(p, of_p, strict=True)]
    mean = math.fsum(terms)
    terms += [weights[1] * b * d for b, d in zip(q, of_q, strict=True)]
    slopes = [a * (weights[0] * d - mean) for a, d in zip(p, of_p, strict=True)]
    if kind == "forward_kl":
        slopes = [a - b if x > -math.inf else 0 for a, b, x in zip(p, q, log_p, strict=True)]
    # A derivative is a probability times a difference of log-ratios, of which these are the size.
    # Under a cap or two scales, the logits themselves are rounded first.
    finite = [(x, y) for x, y in zip(log_p, log_q, strict=True) if x + y > -math.inf]
    apart = min(max((abs(x - y) for x, y in finite), default=0), 30) + bool(softmaxes)
    apart += len(finite) < sum(
        x > -math.inf or y > -math.inf for x, y in zip(log_p, log_q, strict=True)
    )
    chances = [a + b * (kind == "forward_kl") for a, b in zip(p, q, strict=True)]
    sizes = [
        (abs(g) + a * apart) * scale / temperature for g, a in zip(slopes, chances, strict=True)
    ]
    derivatives = [g * c for g, c in zip(slopes, chain, strict=True)]
    return math.fsum(terms), math.fsum(map(abs, terms)), derivatives, sizes
