// A game in JavaScript that learns over HTTP and JSON, and then plays from its exported module with no server:
// move the paddle under the falling ball.
//
//   node external_game.mjs             does both, and runs `paceline` itself (set PACELINE to the command's path)
//   node external_game.mjs URL         learns on a server that was started with the spaces from --spaces
//   node external_game.mjs policy.mjs  plays from the module that `paceline export RUN --out policy.mjs` wrote

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const PACELINE = process.env.PACELINE ?? "paceline";
const WIDTH = 7, HEIGHT = 7, GAMES = 64, ROUNDS = 30;
const SPACES = { observation: { type: "Box", shape: [2] }, action: { type: "Discrete", n: 3 } };

// Math.random takes no seed, so the games come from Park and Miller's generator.
let randomState = 1;

function randomColumn() {
  randomState = (randomState * 48271) % 2147483647;
  return randomState % WIDTH;
}

class Game {
  ball = randomColumn();
  paddle = randomColumn();
  height = HEIGHT;

  move(action) {
    this.paddle = Math.min(WIDTH - 1, Math.max(0, this.paddle + action - 1));
    this.height -= 1;
  }

  report() {
    const terminated = this.height === 0;
    const reward = terminated && this.ball === this.paddle ? 1 : 0;
    return { observation: [this.ball - this.paddle, this.height], reward, terminated };
  }
}

async function post(url, body) {
  const token = process.env.PACELINE_TOKEN;
  const { protocol, hostname } = new URL(url);
  if (token && protocol === "http:" && !["localhost", "127.0.0.1", "[::1]"].includes(hostname)) {
    throw new Error(`The token would cross the network to ${hostname} as plain text. Use https.`);
  }
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const reply = await (await fetch(url, { method: "POST", headers, body: JSON.stringify(body) })).json();
  const refusal = [reply].flat().find((each) => each.code);
  if (refusal) throw new Error(`${refusal.code}: ${refusal.error}`);
  return reply;
}

// Plays many games at once, with one request a frame. Returns the share of balls that were caught.
async function play(server, training) {
  const games = Array.from({ length: GAMES }, () => new Game());
  for (const game of games) game.episode = (await post(`${server}/v1/episodes`, { training })).episode;
  for (;;) {
    const items = games.map((game) => ({ episode: game.episode, ...game.report() }));
    const replies = await post(`${server}/v1/steps`, items);
    if (replies[0].finished) return replies.reduce((sum, reply) => sum + reply.return, 0) / GAMES;
    games.forEach((game, index) => game.move(replies[index].action));
  }
}

async function learn(server) {
  console.log(`Balls caught at first: ${Math.round(100 * (await play(server, true)))}%.`);
  for (let round = 1; round < ROUNDS; round++) await play(server, true);
  console.log(`Balls caught after training: ${Math.round(100 * (await play(server, false)))}%.`);
}

async function playExported(file) {
  const { act } = await import(pathToFileURL(file));
  let caught = 0;
  for (let round = 0; round < GAMES; round++) {
    const game = new Game();
    while (!game.report().terminated) game.move(act(game.report().observation)[0]);
    caught += game.report().reward;
  }
  console.log(`Balls caught by the exported module: ${Math.round((100 * caught) / GAMES)}%.`);
}

async function withOwnServer(folder, use) {
  writeFileSync(join(folder, "spaces.json"), JSON.stringify(SPACES));
  const flags = ["--spaces", join(folder, "spaces.json"), "--out", join(folder, "run"), "--port", "0"];
  const child = spawn(PACELINE, ["serve", ...flags, "--rollout-steps", "64"]);
  const closed = once(child, "close");
  try {
    let log = "";
    const address = new Promise((resolve) =>
      child.stderr.on("data", (text) => {
        const found = (log += text).match(/(http:\S+)\s/);
        if (found) resolve(found[1]);
      }),
    );
    await use(await Promise.race([address, closed.then(() => Promise.reject(new Error(log)))]));
  } finally {
    child.kill();
    await closed;
  }
}

async function learnAndExport() {
  const folder = mkdtempSync(join(tmpdir(), "paceline-"));
  try {
    await withOwnServer(folder, learn);
    execFileSync(PACELINE, ["export", join(folder, "run"), "--out", join(folder, "policy.mjs")]);
    await playExported(join(folder, "policy.mjs"));
  } finally {
    rmSync(folder, { recursive: true });
  }
}

const argument = process.argv[2];
if (argument === "--spaces") console.log(JSON.stringify(SPACES));
else if (!argument) await learnAndExport();
else await (/^https?:/.test(argument) ? learn(argument) : playExported(argument));
