from support.console_harness import SECRETS
from support.firefox import Firefox


def test_firefox_charts_and_acknowledges_an_episode_and_opens_the_history(console, tmp_path):
    episode = console.open_episode()
    with Firefox(tmp_path) as firefox:
        firefox.open_url(f"{console.url}/#token={SECRETS['flight']}&source={episode['source']}")
        firefox.wait_for_element("#detail .js-line")
        for selector in ("#toolbar input", "#toolbar .primary", "dialog .primary"):
            firefox.click_element(selector)
        console.wait_until_published(episode, acknowledged=True)
        firefox.wait_for_element("#episode-actions")
        firefox.click_element("#actions a[href*=incident]")
        firefox.wait_for_element(".search tbody a")
        # plotly.js also inserts the style sheet of its maps, which the policy blocks.
        assert [error for error in firefox.errors if "style-src-elem" not in error] == []
