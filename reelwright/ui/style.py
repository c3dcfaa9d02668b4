"""The page's theme and CSS. Colours come from the theme, so light and dark mode both follow the system."""

import gradio as gr


def theme() -> gr.themes.Base:
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}  # none from the web
    return gr.themes.Default(primary_hue="indigo", neutral_hue="slate", radius_size="md", **fonts).set(
        layout_gap="12px",
        block_shadow="none",
        button_primary_background_fill="*primary_600",
        button_primary_background_fill_hover="*primary_700",
        button_secondary_background_fill="*neutral_100",
        button_secondary_background_fill_hover="*neutral_200",
        button_large_text_size="*text_md",
        body_text_color_subdued="*neutral_500",
    )


CSS = """
.gradio-container { --rw-good: #15803d; --rw-bad: #b91c1c; }
.dark .gradio-container { --rw-good: #4ade80; --rw-bad: #fca5a5; }
.gradio-container .main { max-width: 1500px !important; margin: auto; padding: 10px 28px !important; }
.html-container { padding: 0 !important; font-size: var(--text-md); line-height: 1.5; }
.gradio-container .html-container p { margin: 0; overflow-wrap: anywhere; }
footer { display: none !important; }
#header { align-items: center; margin-bottom: -10px; }
#opener { text-align: right; }
#opener input { display: none; }
.rw-brand { display: flex; align-items: baseline; gap: 10px; }
.rw-brand h1 { margin: 0 !important; font-size: 22px !important; letter-spacing: -0.02em; }
#stage:not(:has(.rw-stage)), :is(#report, #warning, .rw-jobs):not(:has(p)) { display: none; }
.rw-input [data-testid=upload-text] { font-size: 0 !important; }
.rw-input [data-testid=upload-text] > *, .rw-input :is([aria-label^=Trim], [aria-label^=Reset]) {
    display: none !important;
}
#advanced .form { align-items: flex-end; background: var(--block-background-fill); }
.rw-input [data-testid=upload-text]::after {
    content: "Drop or click"; font-size: 13px; color: var(--body-text-color-subdued);
}
input[role=combobox], input[role=listbox] { padding-right: 22px; text-overflow: ellipsis; }

.gradio-container :is(.rw-note, .rw-brand span, .rw-empty p, #plan summary) {
    color: var(--body-text-color-subdued); font-size: 13px;
}
#plan summary { cursor: pointer; }
#report { border-left: 3px solid var(--color-accent) !important; border-radius: 0; padding-left: 10px; }
.gradio-container .rw-error { color: var(--rw-bad); font-size: 13px; }
.gradio-container .rw-fits { color: var(--rw-good); }
.rw-prompt { display: -webkit-box; -webkit-box-orient: vertical; -webkit-line-clamp: 2; overflow: hidden; }
.rw-empty { padding: 64px 16px; text-align: center; }
.rw-card, .rw-job, .rw-stage {
    border: 1px solid var(--border-color-primary); border-radius: var(--block-radius);
    background: var(--block-background-fill); padding: 10px 12px;
}
.rw-stage {
    display: flex; align-items: center; justify-content: center; height: 380px; padding: 0; overflow: hidden;
    background: var(--background-fill-secondary);
}
.gradio-container .rw-stage img { width: 100%; height: 100%; margin: 0; object-fit: contain; }
:is(#player, #clip, #sheet) video { object-fit: contain; }

.rw-bar, .rw-actions { display: flex; align-items: center; gap: 6px; }
.rw-bar p, .rw-text { flex: 1; min-width: 0; }
.rw-job { display: flex; align-items: center; gap: 12px; margin-bottom: 6px; }
.rw-jobs { margin-bottom: -6px !important; }
#comparison .rw-job { margin-top: 8px; }
.gradio-container .rw-button {
    padding: 5px 12px; border-radius: var(--radius-md); font-size: 13px; font-weight: 500; white-space: nowrap;
    background: var(--button-secondary-background-fill); color: var(--button-secondary-text-color); cursor: pointer;
}
.gradio-container .rw-button:hover { background: var(--button-secondary-background-fill-hover); }
.gradio-container .rw-badge {
    flex: 0 0 78px; padding: 2px 0; border-radius: 99px; text-align: center; font-size: 12px; font-weight: 600;
    color: var(--body-text-color-subdued); background: color-mix(in srgb, currentColor 14%, transparent);
}
.gradio-container .rw-running { color: white; background: var(--primary-600); }
.gradio-container .rw-done { color: var(--rw-good); }
.gradio-container .rw-failed { color: var(--rw-bad); }
.rw-progress { margin-top: 4px; font-size: 13px; font-variant-numeric: tabular-nums; }
.rw-progress progress {
    display: block; width: 100%; height: 6px; margin-top: 3px; border: none; border-radius: 3px; overflow: hidden;
    appearance: none; background: var(--border-color-primary);
}
.rw-progress progress::-webkit-progress-bar { background: none; }
.rw-progress progress::-webkit-progress-value { background: var(--primary-500); }
.rw-progress progress::-moz-progress-bar { background: var(--primary-500); }

.rw-grid { display: grid; grid-template-columns: repeat(4, minmax(0, 1fr)); gap: 10px; }
.gradio-container .rw-tile {
    cursor: pointer; border: 2px solid transparent; border-radius: var(--block-radius); overflow: hidden;
    background: var(--neutral-100); text-align: left;
}
.dark .gradio-container .rw-tile { background: var(--neutral-800); }
.gradio-container .rw-tile[aria-pressed=True] { border-color: var(--color-accent); }
.gradio-container .rw-tile img { width: 100%; aspect-ratio: 4 / 3; object-fit: contain; background: black; }
.rw-tile span {
    display: block; padding: 4px 8px; font-size: 12px; white-space: nowrap; overflow: hidden; text-overflow: ellipsis;
}
.gradio-container .rw-table { width: 100%; margin: 6px 0 !important; border-collapse: collapse; font-size: 13px; }
.gradio-container .rw-table, .gradio-container .rw-table :is(tr, td, th) { border: none !important; }
.gradio-container .rw-table :is(td, th) {
    padding: 5px 8px; text-align: left; border-bottom: 1px solid var(--border-color-primary) !important;
}
.rw-table :is(td, th):not(:last-child) { white-space: nowrap; }
.rw-table :is(td, th):last-child { min-width: 200px; }
.rw-scroll { overflow-x: auto; }

@media (max-width: 700px) {
    #header { flex-wrap: nowrap; }
    #opener { flex: none; width: auto; min-width: 0 !important; }
    #opener .rw-note { display: none; }
    .rw-job, .rw-bar { flex-wrap: wrap; }
    .rw-text { flex-basis: 60%; }
    .rw-actions { margin-left: auto; }
    .rw-grid { grid-template-columns: repeat(3, minmax(0, 1fr)); }
}
"""
