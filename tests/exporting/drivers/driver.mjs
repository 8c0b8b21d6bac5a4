// Answers the calls in calls.txt, as engines.py describes. The arguments are the policies' files.
import { readFileSync } from "node:fs";

let seed = 1;
const random = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
const policies = await Promise.all(process.argv.slice(2).map((file) => import(`./${file}`)));
for (const policy of policies) console.log("check", policy.check());
let memory;
for (const line of readFileSync("calls.txt", "utf8").trim().split("\n")) {
  const numbers = line.split(" ").map(Number);
  const [index, reset, temperature] = numbers.splice(0, 3);
  const list = () => (numbers[0] < 0 ? void numbers.shift() : numbers.splice(0, numbers.shift()));
  const policy = policies[index], observation = list(), mask = list();
  if (reset > 0) memory = index % 2 ? [] : new Float32Array(policy.MEMORY_SIZE);
  if (reset < 0) memory = undefined;
  try {
    const action = temperature
      ? policy.sample(observation, mask, memory, temperature, random)
      : policy.act(observation, mask, memory);
    console.log("action", action.join(" "));
  } catch (error) {
    console.log("error", error.message);
  }
}
