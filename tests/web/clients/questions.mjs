// Plays a user who answers questions, on a page that has a tool of its own.
import { setTimeout as sleep } from "node:timers/promises";

import { ai, get, openChat, post, question } from "./sdk.mjs";

async function play(scene, { onProgress, whileWaiting, reload, fails } = {}) {
  const seen = { responses: 0, handed: [] };
  const look = (message) => {
    const running = message.parts.find((part) => part.preliminary);
    if (!running || seen.progress) return;
    seen.progress = running.output;
    post(scene, onProgress);
  };
  const open = () => {
    const page = openChat(scene, look, {
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
        ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
      onToolCall({ toolCall: { toolName: tool, toolCallId } }) {
        seen.handed.push(toolCallId);
        const failure = { state: "output-error", errorText: "No signal" };
        const outcome = fails ? failure : { output: { city: "Oslo" } };
        if (tool === "locate") page.addToolOutput({ tool, toolCallId, ...outcome });
      },
      onFinish: () => seen.responses++,
    });
    return page;
  };
  const reloaded = async () => {
    const page = open();
    page.messages = [question(scene)];
    await page.resumeStream();
    return page;
  };
  const settled = async () => {
    do await sleep(100);
    while (chat.status === "streaming" || chat.status === "submitted");
  };

  let chat = open();
  await chat.sendMessage(question(scene));
  await settled();
  if (reload) chat = await reloaded();
  if (whileWaiting) await post(scene, whileWaiting);
  // Approvals go first, so that the last answer sends them all.
  for (const { state, approval } of chat.lastMessage.parts)
    if (state === "approval-requested")
      await chat.addToolApprovalResponse({ id: approval.id, approved: true });
  for (const { type, state, toolCallId } of chat.lastMessage.parts)
    if (type === "tool-ask_user" && state === "input-available")
      await chat.addToolOutput({ tool: "ask_user", toolCallId, output: "Tuesday" });
  await settled();

  const { messages, status, error } = chat;
  const again = await reloaded();
  const ended = { ...seen, responses: seen.responses - 1, messages, status, error: error?.message };
  const { success: valid } = await ai.safeValidateUIMessages({ messages });
  return [scene, { ...ended, valid, reloaded: again.lastMessage, told: await get(scene, "told") }];
}

console.log(JSON.stringify(Object.fromEntries([
  await play("asked"),
  await play("browser"),
  await play("failing", { fails: true }),
  await play("reloaded", { reload: true }),
  await play("mixed"),
  await play("early"),
  await play("overtaken", { whileWaiting: "answer" }),
  await play("redirected", { whileWaiting: "steer" }),
  await play("stopped", { whileWaiting: "stop" }),
  await play("edited", { whileWaiting: "edit" }),
  await play("progress", { onProgress: "ship" }),
  await play("doubt", { onProgress: "stop" }),
  await play("sources"),
])));
