// One group: its prompt, and its completions side by side, the best first.
"use strict";

const ENDINGS = { length: "cut off", turns: "out of turns", timeout: "timed out", error: "failed" };
const ROLES = new Set(["text", "system", "user", "assistant", "call", "after", "tool", "image", "branch", "returned", "failure"]);
const LABELS = { call: "tool call", after: "after the call", tool: "tool result" };

function groupCard(entry, group, pattern, namesRun) {
  const rollouts = group.rollouts.toSorted((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
  const largest = Math.max(...rollouts.map(({ advantage }) => Math.abs(advantage)));
  const isLong = rollouts.some(({ parts }) => parts.length > 1 || parts[0].text.length > 200);
  const heading = make(
    "div.bar",
    make("h3", `Step ${whole(entry.step)}`),
    namesRun && make("span.of", dot(entry.run), shown(entry.run.name)),
    make("span.hint", shown(group.source, pattern)),
    entry.reward !== null && !entry.spread && make("span.tag", "tied"),
    make("span", make("span.hint", "mean reward "), figure(entry.reward)),
  );
  return make(
    "article.group.panel",
    heading,
    promptBox(group.prompt, pattern),
    make(
      isLong ? "div.rollouts.long" : "div.rollouts",
      rollouts.map((rollout) => {
        const card = rolloutCard(rollout, largest, pattern);
        card.classList.toggle("unmatched", entry.completions > 0 && !inRollout(rollout, pattern));
        return card;
      }),
    ),
  );
}

function promptBox(parts, pattern) {
  return make(
    "div.prompt.scrolls",
    parts.map((part) => partOf(part, pattern)),
  );
}

function factsOf({ rewards, tokens, end }) {
  return make(
    "div.facts",
    Object.entries(rewards).map(([name, value]) => make("span", shown(name), " ", make("b", figure(value)))),
    tokens !== undefined && make("span", counted(tokens, "token")),
    end !== "stop" && make("span.tag", ENDINGS[end] ?? end),
  );
}

function rolloutCard(rollout, largest, pattern) {
  const { parts, reward, advantage, extras } = rollout;
  const side = advantage > 0 ? "above" : advantage < 0 ? "below" : "level";
  const meter = make("span.meter", make("i"));
  meter.firstChild.style.width = `${largest && (50 * Math.abs(advantage)) / largest}%`;
  const scores = make(
    "div.scores",
    make("span", make("span.hint", "reward "), make("b.reward", reward === null ? "none" : figure(reward))),
    meter,
    make("span", make("span.hint", "adv. "), make("b.advantage", (advantage > 0 ? "+" : "") + figure(advantage))),
  );
  const logged = Object.entries(extras).map(([name, text]) =>
    make("div.extra", make("span.role", shown(name)), make("pre", shown(text, pattern))),
  );
  return make(
    `div.rollout.${side}`,
    scores,
    make(
      "div.scrolls",
      parts.map((part) => partOf(part, pattern)),
      logged,
    ),
    factsOf(rollout),
  );
}

function partOf({ role, text, name, turn, reward }, pattern) {
  const label = turn ? `turn ${turn}` : (LABELS[role] ?? role);
  const details = [
    name && make("b", shown(name, pattern)),
    typeof reward === "number" && make("b", `reward ${figure(reward)}`),
  ];
  return make(
    `div.part.${ROLES.has(role) ? role : "user"}`,
    role !== "text" && make("span.role", shown(label), details),
    text ? make("pre", shown(text, pattern)) : ["text", "returned"].includes(role) && make("span.hint", "empty"),
  );
}
