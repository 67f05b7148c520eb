// Plays a user through turns with tools, and prints what the SDK ends up holding.
import { setTimeout as sleep } from "node:timers/promises";

import { ai, openChat, post, question } from "./sdk.mjs";

async function play(scene, { onText, whileWaiting, reload, approved = true } = {}) {
  const seen = { responses: 0, asked: [], handed: [] };
  const look = (message) => {
    if (!message.parts.some((part) => part.text === "Old")) return;
    onText?.();
    onText = null;
  };
  const options = {
    sendAutomaticallyWhen: (chat) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
    onToolCall: ({ toolCall }) => void seen.handed.push(toolCall.toolName),
    onFinish: () => seen.responses++,
  };
  const reloaded = async () => {
    const page = openChat(scene, look, options);
    page.messages = [question(scene)];
    await page.resumeStream();
    return page;
  };
  let chat = openChat(scene, look, options);
  await chat.sendMessage(question(scene));
  while (chat.lastMessage.metadata.waiting_step && !chat.error) {
    if (reload) chat = await reloaded();
    if (whileWaiting) await post(scene, whileWaiting);
    const waiting = chat.lastMessage.parts.filter((part) => part.state === "approval-requested");
    seen.asked.push(waiting.map((part) => part.toolCallId));
    const before = seen.responses;
    for (const { approval } of waiting) {
      await chat.addToolApprovalResponse({ id: approval.id, approved, reason: "Because" });
    }
    while (seen.responses === before) await sleep(10);
  }
  const { messages, status, error } = chat;
  const ended = structuredClone({ ...seen, messages, status, error: error?.message });
  const isValid = async (messages) => (await ai.safeValidateUIMessages({ messages })).success;
  const again = await reloaded();
  const valid = [await isValid(messages), await isValid(again.messages)];
  return [scene, { ...ended, valid, reloaded: again.lastMessage }];
}

console.log(JSON.stringify(Object.fromEntries([
  await play("lookup"),
  await play("approved"),
  await play("twice", { reload: true }),
  await play("denied", { approved: false }),
  await play("failing"),
  await play("mixed"),
  await play("steered", { onText: () => post("steered", "steer") }),
  await play("cut"),
  await play("redirected", { whileWaiting: "steer" }),
  await play("stopped", { whileWaiting: "stop" }),
])));
