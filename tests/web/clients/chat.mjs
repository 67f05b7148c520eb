// Usage: node chat.mjs FOLDER PACKAGE URL. Drives the class behind `useChat` through each scene,
// and prints what it ends up holding.
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [folder, name, url] = process.argv.slice(2);
const ai = await import(pathToFileURL(createRequire(`${folder}/`).resolve(name)));

async function play(scene, { onText, resume } = {}) {
  const seen = {};
  const look = (message) => {
    if (!message.parts.some((part) => part.text === "Old")) return;
    onText?.(chat);
    onText = null;
  };
  const state = {
    status: "ready",
    messages: [],
    snapshot: (value) => structuredClone(value),
    pushMessage(message) { this.messages.push(message); look(message); },
    replaceMessage(index, message) { this.messages[index] = message; look(message); },
    popMessage() { this.messages.pop(); },
  };
  const chat = new ai.AbstractChat({
    id: scene,
    state,
    transport: new ai.DefaultChatTransport({ api: `${url}/chat` }),
    onFinish: ({ finishReason }) => (seen.finish = finishReason),
  });
  await chat.sendMessage({ id: scene, role: "user", parts: [{ type: "text", text: "Hi" }] });
  if (resume) {
    const resumed = chat.resumeStream();
    onText = () => post(scene, resume);
    await resumed;
  }
  const { messages, status, error } = chat;
  return [scene, { ...seen, messages, status, error: error?.message }];
}

const post = (scene, command) => fetch(`${url}/chat/${scene}/${command}`, { method: "POST" });

console.log(JSON.stringify(Object.fromEntries([
  await play("plain"),
  await play("tool"),
  await play("rewritten"),
  await play("cut"),
  await play("rejected"),
  await play("steered", { onText: () => post("steered", "steer") }),
  await play("stopped", { onText: () => post("stopped", "stop") }),
  await play("resumed", { onText: (chat) => chat.stop(), resume: "steer" }),
])));
